//! Any descriptor, then views, exports, copies, casts and writes, all checked against a model.

#![no_main]

mod copies;
mod input;
mod model;
mod producer;
mod views;

use std::sync::Arc;

use copies::Subject;
use dlbridge::{Device, Tensor};
use input::{Descriptor, Step, View};
use libfuzzer_sys::fuzz_target;
use model::{Model, is_small};
use producer::{Memory, span};

const MAX_STEPS: usize = 24;
const MAX_COPIED_BYTES: usize = 1 << 16;

/// How many bits into the memory the tensor's first element lies.
fn first_bit(tensor: &Tensor, memory: &Memory) -> i128 {
    8 * (tensor.data_ptr().addr() as i128 + tensor.byte_offset() as i128 - memory.address() as i128)
}

/// The elements that a consumer would find in the tensor's header, unless they are too many.
fn observe(tensor: &Tensor, memory: &Memory) -> Option<Model> {
    let (first, bits) = (first_bit(tensor, memory), tensor.dtype().bits());
    is_small(tensor.shape()).then(|| Model::strided(first, tensor.shape(), tensor.strides(), bits))
}

/// From the tensor's lowest byte to just past its highest.
fn bytes_reached(tensor: &Tensor, memory: &Memory) -> (i128, i128) {
    let (low, high) = span(tensor.shape(), tensor.strides(), tensor.dtype().bits());
    let first = first_bit(tensor, memory);
    ((first + low) >> 3, (first + high + 7) >> 3)
}

fn checked_view(tensor: &Tensor, view: &View, memory: &Memory) -> Option<Tensor> {
    let before = observe(tensor, memory);
    let taken = views::take(tensor, view)?
        .inspect_err(|error| {
            before.iter().for_each(|before| views::check_refusal(before, view, error.kind()))
        })
        .ok()?;
    // This much holds for tensors of any size.
    assert!(taken.is_readonly() || !tensor.is_readonly());
    if !taken.is_empty() {
        let (inner, outer) = (bytes_reached(&taken, memory), bytes_reached(tensor, memory));
        assert!(!tensor.is_empty() && outer.0 <= inner.0 && inner.1 <= outer.1);
    }
    if let (Some(before), Some(after)) = (before, observe(&taken, memory)) {
        views::check((&before, tensor.dtype().bits()), view, (&after, taken.dtype().bits()));
    }
    Some(taken)
}

fn subject<'a>(tensor: &'a Tensor, memory: &'a Memory) -> Option<Subject<'a>> {
    let is_quick = tensor.device() == Device::CPU && tensor.nbytes() <= MAX_COPIED_BYTES;
    Some(Subject { tensor, model: observe(tensor, memory).filter(|_| is_quick)?, memory })
}

fn run(root: Tensor, steps: &[Step], memory: &Arc<Memory>) {
    let mut tensors = vec![root];
    for step in steps.iter().take(MAX_STEPS) {
        let tensor = tensors.last().unwrap();
        let earlier = |at: u8| &tensors[usize::from(at) % tensors.len()];
        let check =
            |check: &dyn Fn(Subject<'_>)| subject(tensor, memory).into_iter().for_each(check);
        match *step {
            Step::View(ref view) => tensors.extend(checked_view(tensor, view, memory)),
            Step::Return(at) => tensors.push(earlier(at).clone()),
            Step::Copy => check(&|subject| subject.copy()),
            Step::Cast(to) => {
                check(&|subject| to.known().into_iter().for_each(|to| subject.cast(to)))
            }
            Step::Concat(axis) => check(&|subject| subject.concat(axis.0)),
            Step::Assign(at) => {
                check(&|dst| subject(earlier(at), memory).iter().for_each(|src| dst.assign(src)))
            }
            Step::Fill(value) => check(&|subject| subject.fill(value)),
        }
    }
    // The last view must keep the memory alive by itself.
    let last = tensors.pop().unwrap();
    drop(tensors);
    assert_eq!(Arc::strong_count(memory), 2);
    subject(&last, memory).inspect(|subject| subject.copy());
}

fuzz_target!(|input: (Descriptor, Vec<Step>)| {
    let (tensor, memory) = producer::import(&input.0);
    if let Some(tensor) = tensor {
        run(tensor, &input.1, &memory);
    }
    assert_eq!(Arc::strong_count(&memory), 1, "the deleter runs exactly once");
});
