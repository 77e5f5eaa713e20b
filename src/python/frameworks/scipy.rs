//! SciPy, whose sparse arrays are refused by name.

use super::profile::{Intake, Profile};

const SPARSE: Intake = Intake::Refused { what: "a sparse array", remedy: "call .toarray() first" };

pub(super) static PROFILE: Profile = Profile {
    package: "scipy",
    sources: &[("sparray", SPARSE), ("spmatrix", SPARSE)],
    ..Profile::USUAL
};
