//! The pool behind large copies.

use std::num::NonZeroUsize;
use std::thread;

use dlbridge::{num_threads, set_num_threads};

use crate::support::numbered;

/// Large enough for several threads.
fn transposes_correctly() -> bool {
    let columns = numbered(&[1000, 1000]).transposed();
    columns.iter::<i32>().unwrap().eq(columns.to_vec::<i32>().unwrap())
}

#[cfg(unix)]
fn assert_transposes_in_a_forked_child() {
    // SAFETY: the child only copies, and leaves without returning to the test harness. The alarm
    // turns a hang into a failure.
    let status = unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(120);
            libc::_exit((!std::panic::catch_unwind(transposes_correctly).unwrap_or(false)).into());
        }
        let mut status = -1;
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        status
    };
    assert_eq!(status, 0);
}

#[test]
fn any_number_of_threads_gives_the_same_result_here_and_in_a_forked_child() {
    // The last number stays, so that other tests have threads on any machine.
    for threads in [1, 7, 3] {
        set_num_threads(NonZeroUsize::new(threads).unwrap());
        assert_eq!(num_threads(), threads);
        assert!(transposes_correctly());
    }
    #[cfg(unix)]
    assert_transposes_in_a_forked_child();
}

#[test]
fn several_callers_share_the_pool() {
    let callers = [(); 4].map(|()| thread::spawn(transposes_correctly));
    assert!(callers.into_iter().all(|caller| caller.join().unwrap()));
}
