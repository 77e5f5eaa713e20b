//! With the `python` feature, tells the code which Python it is built for, and refuses one that it
//! cannot work with.

#[cfg(not(feature = "python"))]
fn main() {
    println!("cargo::rerun-if-changed=build.rs");
}

#[cfg(feature = "python")]
fn main() {
    use pyo3_build_config::{PythonAbiKind, PythonVersion, StableAbi};

    println!("cargo::rerun-if-changed=build.rs");
    pyo3_build_config::use_pyo3_cfgs();
    let abi = pyo3_build_config::get().target_abi();
    match abi.kind() {
        PythonAbiKind::Stable(StableAbi::Abi3)
            if abi.version() < (PythonVersion { major: 3, minor: 11 }) =>
        {
            println!(
                "cargo::error=dlbridge needs the buffer protocol, which the stable ABI of Python {} \
             lacks; use PyO3's feature \"abi3-py311\" or a later one, or build without abi3",
                abi.version()
            )
        }
        PythonAbiKind::Stable(StableAbi::Abi3t) => println!(
            "cargo::error=dlbridge reads NumPy's objects, whose layout abi3t hides; leave out \
             PyO3's abi3t features, and build for each free-threaded Python"
        ),
        _ => {}
    }
}
