//! The ways in which Python objects lend their memory. Each has both directions.

pub(super) mod capsule;
pub(super) mod strided;

pub(super) mod buffer;
pub(super) mod dlpack;
pub(super) mod numpy;

pub(super) mod arrow;
pub(super) mod exchange;
pub(super) mod interface;

use pyo3::PyResult;

use super::casts::Checks;
use crate::DType;
use crate::handover::{Imported, Sharing};

/// How an import is to go.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Options {
    /// The consumer's stream, as the array API numbers it.
    pub stream: Option<isize>,
    /// The data type that the values are meant for.
    pub dtype: Option<DType>,
    /// What a route checks if it makes that cast itself.
    pub checks: Checks,
    pub copies: Copies,
    pub purpose: Purpose,
    /// Whether a producer is to be kept alive along with its capsule.
    pub holds_producer: bool,
    /// Whether the memory is likely to be on the CPU. It decides only what is tried first.
    pub expects_cpu: bool,
}

/// What the source is wanted for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Purpose {
    #[default]
    Use,
    /// Its values are read during this call, and no gradient can be lost.
    Compare,
    /// Its values are read during this call, for a copy or a check. Memory that can change is not shared.
    Read,
    /// It is refused as for use, but its values are not needed.
    Describe,
}

/// What the importer thinks of a copy that the producer makes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Copies {
    #[default]
    Allowed,
    /// It has to know of one, even at the price of asking twice.
    Reported,
    Forbidden,
}

impl Options {
    /// Whether a copy need not be made, as [`Imported::foreseen`] tells as much.
    pub(super) fn foresees(self) -> bool {
        self.purpose == Purpose::Describe
    }

    pub(super) fn with_values(self) -> Self {
        Self { purpose: if self.foresees() { Purpose::Read } else { self.purpose }, ..self }
    }

    /// For a part of the object, which goes into one copy with the others.
    pub(super) fn for_part(self) -> Self {
        let Self { dtype, checks, purpose, .. } = self.with_values();
        Self { dtype, checks, purpose, ..Self::default() }
    }

    #[inline]
    pub(super) fn of(request: crate::Request) -> Self {
        let copies = if request.copy == crate::CopyMode::Never {
            Copies::Forbidden
        } else {
            Copies::Allowed
        };
        Self { dtype: request.dtype, copies, ..Self::default() }
    }
}

/// `source`, marked as a copy for `reason` if taking it `again` gives other memory. That is how a
/// route is found out that cannot be asked: two copies are not at one address.
pub(super) fn unless_copied(
    source: Imported,
    reason: &'static str,
    again: impl FnOnce() -> PyResult<Imported>,
) -> Imported {
    let is_open = matches!(source.sharing(), Sharing::Borrowed | Sharing::Unsure(_))
        && !source.tensor.is_empty();
    // A source that cannot be taken a second time has given its own memory away.
    let differs = || again().is_ok_and(|again| again.tensor.data_ptr() != source.tensor.data_ptr());
    if is_open && differs() { source.copied(reason) } else { source }
}
