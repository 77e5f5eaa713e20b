//! When GNU OpenMP, on which torch runs, is safe to use.
//!
//! It keeps a whole team for each thread that has used it, ends the process if it cannot start one,
//! and in a forked child waits for the parent's team for good. So only the main thread of a process
//! that was not forked uses it.

use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{OnceLock, RwLock};
use std::thread;

struct Runtime {
    pause: unsafe extern "C" fn(c_int) -> c_int,
    /// The process, whose number is also its main thread's.
    process: u32,
}

static RUNTIME: OnceLock<Runtime> = OnceLock::new();
/// The largest team that the main thread has been let to start since its last fork.
static TEAM: AtomicUsize = AtomicUsize::new(0);

/// Whether the runtime that `library` uses can be made safe. To be called once.
pub(super) fn prepare(library: &'static libloading::Library) -> bool {
    // SAFETY: OpenMP 5 gives the function this type.
    let pause = unsafe { super::function(library, c"omp_pause_resource_all") };
    is_first_of_its_program()
        && pause.is_some_and(|pause| RUNTIME.set(Runtime { pause, process: std::process::id() }).is_ok())
        // SAFETY: the handler can run on any thread, and Python never unloads an extension.
        && unsafe { libc::pthread_atfork(Some(stop_team), None, None) } == 0
}

/// Whether this thread may now run a team of that many.
pub(super) fn can_run(threads: usize) -> bool {
    let is_allowed =
        on_main_thread().is_some() && (threads <= TEAM.load(Relaxed) || can_start(threads - 1));
    if is_allowed {
        TEAM.fetch_max(threads, Relaxed);
    }
    is_allowed
}

fn on_main_thread() -> Option<&'static Runtime> {
    // SAFETY: the call takes no arguments. Older C libraries have no function for it.
    let thread = unsafe { libc::syscall(libc::SYS_gettid) };
    RUNTIME.get().filter(|runtime| i64::from(runtime.process) == thread)
}

/// Tries it out, with the stacks that the C library usually gives.
#[cold]
fn can_start(threads: usize) -> bool {
    let gate = RwLock::new(());
    thread::scope(|scope| {
        let closed = gate.write();
        let start = |_| {
            thread::Builder::new()
                .stack_size(8 << 20)
                .spawn_scoped(scope, || drop(gate.read()))
                .ok()
        };
        let started: Vec<_> = (0..threads).map_while(start).collect();
        drop(closed);
        started.into_iter().filter_map(|thread| thread.join().ok()).count() == threads
    })
}

/// Without this, our use of the team would keep torch from working in the child. It starts again
/// when it is next needed.
extern "C" fn stop_team() {
    const SOFT: c_int = 1;
    if let Some(runtime) = on_main_thread().filter(|_| TEAM.swap(0, Relaxed) > 0) {
        // SAFETY: it may be called at any time, and refuses inside a parallel region.
        unsafe { (runtime.pause)(SOFT) };
    }
}

/// This library may have been loaded after a fork, which only the kernel then remembers. A kernel
/// that shows no flags at all is not trusted.
fn is_first_of_its_program() -> bool {
    const FORKED_WITHOUT_EXEC: u32 = 0x40;
    let status = std::fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let flags = status.rsplit(')').next().and_then(|fields| fields.split_whitespace().nth(6));
    (flags.and_then(|flags| flags.parse::<u32>().ok()))
        .is_some_and(|flags| flags != 0 && flags & FORKED_WITHOUT_EXEC == 0)
}
