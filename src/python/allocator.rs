//! New memory from a framework's own allocator, for its copies and for kernels' results.
//!
//! On a GPU it is one of the framework's own arrays if possible. Those need no pool of ours, and its
//! `record_stream` and graphs work on them, as they do not on foreign memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;

use super::frameworks::{ArrayType, Entrance, Framework, FrameworkRef, Ordering};
use super::owner::Held;
use super::protocols::Options;
use super::protocols::exchange::ExchangeApi;
use crate::allocate::Placement;
use crate::cuda::{Buffer, GpuFramework, Stream};
use crate::storage::{Draft, Owner};
use crate::{Needs, Tensor};

pub(super) struct Allocator {
    pub framework: Option<&'static dyn Framework>,
    pub api: Option<ExchangeApi>,
}

/// The owner of memory that a framework has allocated as an array.
struct OwnArray {
    framework: &'static dyn Framework,
    array: Held,
    /// Once Python has the array, its shape and its flags can change.
    is_given: AtomicBool,
    tensor: Tensor,
}

impl Allocator {
    pub(super) fn of_target(target: &FrameworkRef) -> Self {
        match (target, target.entrance()) {
            (&FrameworkRef::BuiltIn(framework), _) => {
                Self { framework: Some(framework), api: None }
            }
            (_, Some(&Entrance::Exchange(api))) => Self { framework: None, api: Some(api) },
            _ => Self { framework: None, api: None },
        }
    }

    /// An unwritten, contiguous tensor that nothing else can see, or `None` if that cannot be asked for.
    /// `order` is the allocator's framework and its stream, if it gives memory only to later work there.
    #[inline]
    pub(super) fn allocate(
        &self,
        py: Python<'_>,
        shape: &[usize],
        Placement { dtype, device, .. }: Placement,
        order: Option<(&Arc<dyn GpuFramework>, Stream)>,
    ) -> PyResult<Option<Tensor>> {
        if self.framework.map_or(Ok(false), |framework| framework.is_allocator_watched(py))? {
            return Ok(None);
        }
        let on_stream =
            self.framework.filter(|it| order.is_some() && it.ordering() == Ordering::OnStream);
        let tensor = if let Some(framework) = on_stream
            && let Some(array) = framework.empty(py, shape, dtype, device)?
        {
            let tensor =
                framework.import(&array, ArrayType::of(&array)?, Options::default())?.tensor;
            let shape = bytemuck::cast_slice(shape);
            tensor.check(&Needs::new().shape(shape).dtype(dtype).contiguous().writable())?;
            Some(holding(OwnArray {
                framework,
                array: Held::new(&array),
                is_given: false.into(),
                tensor,
            }))
        } else if let Some(api) = self.api {
            // Only of a framework that is described do we know that its memory has no Python object.
            api.allocate(shape, dtype, device, self.framework.is_some())?
        } else {
            None
        };
        if let Some((tensor, (user, stream))) = tensor.as_ref().zip(order) {
            tensor.uses().add_framework(user);
            tensor.uses().set_reused_on(stream);
        }
        Ok(tensor)
    }
}

fn holding(own: OwnArray) -> Tensor {
    let (layout, description) = (Draft::of(own.tensor.layout()), own.tensor.block.description());
    let owner = Owner::Typed { value: Box::new(own), is_exclusive: true };
    // SAFETY: the layout and the description are those of a tensor that the owner holds.
    Tensor { block: unsafe { layout.finish(description, owner) } }
}

/// The array that `target` has allocated, if `tensor` is just that and it has not been given out.
pub(super) fn own_array<'py>(
    py: Python<'py>,
    tensor: &Tensor,
    target: &dyn Framework,
) -> Option<Bound<'py, PyAny>> {
    let own = tensor.block.typed_owner::<OwnArray>()?;
    let facts = |it: &Tensor| (it.data_ptr(), it.spec(), it.is_contiguous(), it.is_readonly());
    let is_it = own.framework.is(target) && facts(tensor) == facts(&own.tensor);
    (is_it && !own.is_given.swap(true, Relaxed)).then(|| own.array.bind(py))
}
