//! Fixes the clocks and the random numbers of this process, so that a run repeats exactly.
//!
//! The seams cover Highwater's own code. Its libraries go around them: tokio picks among ready branches at random,
//! openraft draws its timeouts, hash maps draw their keys, and h2 reads the real clock. Without this module, two runs of
//! one seed differ within their first simulated second. All of those end in two functions of the C library, and a
//! program's own definitions take precedence over the library's. Only this program has them, and only on Linux.

#![expect(unsafe_code, reason = "replacing a function of the C library needs its symbol and its raw pointers")]

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_uint, c_void};
use std::time::Duration;

use fastrand::Rng;

const SIMULATED_EPOCH: Duration = Duration::from_secs(1_700_000_000);

thread_local! {
    static RANDOM: RefCell<Option<Rng>> = const { RefCell::new(None) };
    static ELAPSED: Cell<Option<Duration>> = const { Cell::new(None) };
}

/// Fixes both for this thread, which must be new. tokio also counts its runtimes, so a process can do only one run.
pub fn enter(seed: u64) {
    fastrand::seed(seed);
    RANDOM.set(Some(Rng::with_seed(seed)));
    set_elapsed(Duration::ZERO);
}

pub fn set_elapsed(elapsed: Duration) {
    ELAPSED.set(Some(elapsed));
}

/// # Safety
///
/// `buffer` must have room for `length` bytes.
#[cfg(target_os = "linux")]
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut c_void, length: usize, flags: c_uint) -> isize {
    RANDOM.with_borrow_mut(|random| match random {
        Some(random) => {
            // SAFETY: Each index is within the caller's buffer.
            (0..length).for_each(|index| unsafe { buffer.cast::<u8>().add(index).write(random.u8(..)) });
            length.cast_signed()
        }
        // SAFETY: The system call has the same contract as this function.
        None => unsafe { libc::syscall(libc::SYS_getrandom, buffer, length, flags) as isize },
    })
}

/// # Safety
///
/// `time` must be valid for a write.
#[cfg(target_os = "linux")]
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> c_int {
    let Some(elapsed) = ELAPSED.get() else {
        // SAFETY: The system call has the same contract as this function.
        return unsafe { libc::syscall(libc::SYS_clock_gettime, clock, time) as c_int };
    };
    let now = SIMULATED_EPOCH + elapsed;
    // SAFETY: The caller has promised that the pointer is valid.
    unsafe { time.write(libc::timespec { tv_sec: now.as_secs() as _, tv_nsec: now.subsec_nanos().into() }) };
    0
}
