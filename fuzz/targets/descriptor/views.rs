//! Views and exports, and what the model expects of each.

use dlbridge::ffi::DlpackFlags;
use dlbridge::{ErrorKind, Index, Result, Tensor};

use crate::input::View;
use crate::model::{Model, is_small, resolve};

fn index(entries: &[crate::input::Entry]) -> Vec<Index> {
    entries.iter().map(|&entry| entry.into()).collect()
}

/// `None` if the step names no data type.
pub fn take(tensor: &Tensor, view: &View) -> Option<Result<Tensor>> {
    Some(match view {
        View::Slice(entries) => tensor.slice(&index(&entries.0)),
        View::Permute(axes) => tensor.permute(&axes.signed()),
        View::SwapAxes(a, b) => tensor.swap_axes(a.0, b.0),
        View::Transposed => Ok(tensor.transposed()),
        View::Squeeze(axis) => tensor.squeeze(axis.0),
        View::Unsqueeze(axis) => tensor.unsqueeze(axis.0),
        View::Broadcast(shape) => tensor.broadcast_to(&shape.extents()),
        View::Collapsed => Ok(tensor.collapsed()),
        View::Reshape(shape) => tensor.reshape(&shape.signed()),
        View::Flatten(first, last) => tensor.flatten(first.0, last.0),
        View::FlattenTo(rank) => tensor.flatten_to(rank.0 as usize),
        View::FlattenAround(first, last) => tensor.flatten_around(first.0, last.0),
        View::As(dtype) => tensor.view(dtype.known()?),
        View::Reinterpret(shape, dtype) => tensor.reinterpret(&shape.extents(), dtype.known()?),
        View::ReadOnly => Ok(tensor.to_readonly()),
        // SAFETY: the export is ours.
        View::Export => unsafe { Tensor::from_dlpack(tensor.clone().into_dlpack().as_ptr()) },
        View::ExportLegacy => (tensor.clone().into_dlpack_legacy())
            // SAFETY: the export is ours.
            .and_then(|managed| unsafe { Tensor::from_dlpack_legacy(managed.as_ptr()) }),
        View::RoundTrip => {
            let (owner, mut flags) = (tensor.clone(), DlpackFlags::empty());
            flags.set(DlpackFlags::READ_ONLY, tensor.is_readonly());
            flags.set(DlpackFlags::IS_SUBBYTE_TYPE_PADDED, tensor.dtype().is_padded());
            // SAFETY: the closure keeps the elements alive.
            let back =
                unsafe { Tensor::from_foreign(tensor.as_dl_tensor(), flags, || drop(owner)) };
            Ok(back.expect("whatever dlbridge exports, it imports"))
        }
    })
}

/// What the model makes of the views that choose elements; `Some(None)` if it refuses them.
fn chosen(before: &Model, view: &View) -> Option<Option<Model>> {
    let rank = before.shape.len();
    let at_axis = |axis: usize, entry: Index| {
        before.slice(&[vec![Index::step(1); axis], vec![entry]].concat())
    };
    let mut axes: Vec<_> = (0..rank as isize).collect();
    Some(match view {
        View::Slice(entries) => before.slice(&index(&entries.0)),
        View::Permute(axes) => before.permute(&axes.signed()),
        View::SwapAxes(a, b) => resolve(a.0, rank).zip(resolve(b.0, rank)).and_then(|(a, b)| {
            axes.swap(a, b);
            before.permute(&axes)
        }),
        View::Transposed => before.permute(&axes.into_iter().rev().collect::<Vec<_>>()),
        View::Squeeze(axis) => (resolve(axis.0, rank).filter(|&axis| before.shape[axis] == 1))
            .and_then(|axis| at_axis(axis, Index::At(0))),
        View::Unsqueeze(axis) => {
            resolve(axis.0, rank + 1).and_then(|axis| at_axis(axis, Index::NewAxis))
        }
        View::Broadcast(shape) if is_small(&shape.extents()) => before.broadcast(&shape.extents()),
        View::ReadOnly | View::Export | View::RoundTrip => Some(before.clone()),
        _ => return None,
    })
}

/// Checks a view that was refused.
pub fn check_refusal(before: &Model, view: &View, error: &ErrorKind) {
    if let Some(Some(expected)) = chosen(before, view) {
        assert!(matches!(error, ErrorKind::InsideByte { .. }), "{error}");
        assert_ne!(expected.cells[0] % 8, 0);
    }
    if let (View::Reshape(shape), ErrorKind::CopyRequired { .. }) = (view, error) {
        let known = shape.signed().iter().product::<isize>().unsigned_abs();
        let infer = |extent| usize::try_from(extent).unwrap_or(before.cells.len() / known);
        assert!(!before.has_view_as(&shape.signed().into_iter().map(infer).collect::<Vec<_>>()));
    }
}

/// Checks a view that was made. Each side comes with the bits of its elements.
pub fn check((before, from): (&Model, usize), view: &View, (after, to): (&Model, usize)) {
    match (chosen(before, view), view) {
        (Some(expected), _) => assert_eq!(Some(after), expected.as_ref()),
        (_, View::Reinterpret(shape, _)) => {
            assert_eq!(after.shape, shape.extents());
            if let Some(&first) = after.cells.first() {
                assert_eq!(first, before.cells[0]);
                assert_eq!((before.runs(from).len(), after.runs(to).len()), (1, 1));
            }
        }
        _ => assert_eq!(after.runs(to), before.runs(from)),
    }
}
