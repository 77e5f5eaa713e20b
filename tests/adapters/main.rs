//! The conversions to and from other crates. Each module needs the feature of its name.

#[cfg(feature = "cudarc")]
mod cudarc;
#[cfg(feature = "dlpark")]
mod dlpark;
#[cfg(feature = "ndarray")]
mod ndarray;
#[cfg(feature = "serde")]
mod serde;

/// Whether there is a CUDA driver, real or simulated. If not, it says that the test is skipped, or
/// fails it if the simulator was meant to be there.
#[cfg(any(feature = "cudarc", feature = "serde"))]
fn has_gpu() -> bool {
    let Err(reason) = dlbridge::cuda::device_count() else { return true };
    assert!(std::env::var_os("DLBRIDGE_SIMULATOR_VERDICT").is_none(), "no simulator: {reason}");
    let line = format!("SKIPPED {}: {reason}\n", std::thread::current().name().unwrap_or("a test"));
    // Written directly, since the test harness hides what a passing test prints.
    std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).unwrap();
    false
}
