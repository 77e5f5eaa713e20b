//! The ways in which Python objects lend their memory. Each file has both directions.

pub(super) mod capsule;
pub(super) mod strided;

pub(super) mod buffer;
pub(super) mod exchange;
pub(super) mod numpy;

pub(super) mod dlpack;
pub(super) mod interface;

use crate::DType;

/// How an import is to go.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Options {
    /// The consumer's stream, as the array API numbers it.
    pub stream: Option<isize>,
    /// The data type that the values are meant for.
    pub dtype: Option<DType>,
    pub copies: Copies,
}

/// What the importer thinks of a copy that the producer makes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Copies {
    #[default]
    Allowed,
    /// It has to know of one, even at the price of asking twice.
    #[cfg_attr(not(feature = "extension"), expect(dead_code, reason = "only explain asks"))]
    Reported,
    Forbidden,
}

#[cfg(feature = "extension")]
impl Options {
    #[inline]
    pub(super) fn of(request: crate::Request) -> Self {
        let copies = if request.copy == crate::CopyMode::Never {
            Copies::Forbidden
        } else {
            Copies::Allowed
        };
        Self { stream: None, dtype: request.dtype, copies }
    }
}
