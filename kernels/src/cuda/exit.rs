//! Ending a process whose threads may still be inside the driver or NCCL.

/// Has the process's exit leave out the C exit handlers that are registered so far. Those of NVIDIA's libraries free
/// what such a thread is using, and the process then ends with a segmentation fault in place of its status.
pub fn skip_exit_handlers() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        use std::ffi::{c_int, c_void};

        unsafe extern "C" {
            fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
            safe fn _exit(status: c_int) -> !;
        }
        extern "C" fn leave(status: c_int, _: *mut c_void) {
            _exit(status)
        }
        // SAFETY: the handler has glibc's signature, and reads no argument. The last one registered runs first.
        unsafe { on_exit(leave, std::ptr::null_mut()) };
    }
}

#[cfg(all(test, target_os = "linux", target_env = "gnu"))]
mod tests {
    use std::process::Command;

    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }

    extern "C" fn crash() {
        std::process::abort()
    }

    #[test]
    fn the_status_survives_a_handler_that_would_crash() {
        const SKIPS: &str = "DFLASH_FLOW_TEST_SKIPS";
        if let Ok(skips) = std::env::var(SKIPS) {
            atexit(crash);
            skips.parse::<bool>().unwrap().then(super::skip_exit_handlers);
            std::process::exit(7);
        }
        let status = |skips| {
            let mut own = Command::new(std::env::current_exe().unwrap());
            own.arg("cuda::exit::tests").env(SKIPS, skips).output().unwrap().status.code()
        };
        assert_eq!([status("false"), status("true")], [None, Some(7)]);
    }
}
