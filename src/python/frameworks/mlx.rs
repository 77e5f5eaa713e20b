//! mlx, which is given tensors like any array API namespace.

use super::profile::{Intake, Profile};
use crate::handover::{Sharing, Source};

pub(super) static PROFILE: Profile = Profile {
    package: "mlx",
    // Its copies and its lazy operations share an array's buffer, so a kernel must not write that.
    sources: &[(
        "array",
        Intake::With(|array, origin, options| {
            let source = origin.take_by_dlpack(array, options)?;
            let is_writable = source.sharing == Sharing::Borrowed && !source.tensor.is_readonly();
            Ok(if is_writable { Source { sharing: Sharing::Immutable, ..source } } else { source })
        }),
    )],
    namespace: Some("mlx.core"),
    is_replaceable: true,
    ..Profile::USUAL
};
