//! Each device's primary context, which is the one that the frameworks use.

use std::ffi::c_uint;
use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, OnceLock};

use super::driver::{Driver, Handle, call};
use super::kernels::Module;
use crate::{Error, Result};

pub(super) struct Context {
    pub driver: &'static Driver,
    pub ordinal: u32,
    /// Retained at first use and never released, since other libraries' memory lives in it.
    handle: AtomicPtr<std::ffi::c_void>,
    pub module: Mutex<Option<Module>>,
}

/// Whether the driver runs and has this device. If not, no work can be pending on it.
pub(super) fn is_usable(ordinal: u32) -> bool {
    Driver::get().is_ok_and(|driver| (ordinal as usize) < driver.device_count)
}

impl Context {
    pub(super) fn all() -> Result<&'static [Self]> {
        static CONTEXTS: OnceLock<Vec<Context>> = OnceLock::new();
        let driver = Driver::get()?;
        let unused = |ordinal| Self {
            driver,
            ordinal,
            handle: AtomicPtr::default(),
            module: Mutex::new(None),
        };
        Ok(CONTEXTS.get_or_init(|| (0..driver.device_count as u32).map(unused).collect()))
    }

    pub(super) fn of(ordinal: u32) -> Result<&'static Self> {
        let all = Self::all()?;
        all.get(ordinal as usize).ok_or_else(|| {
            Error::invalid(format!(
                "there is no device cuda:{ordinal}; use an index below {}",
                all.len()
            ))
        })
    }

    /// The contexts that some library in this process has started.
    pub(super) fn active() -> Result<Vec<&'static Self>> {
        let mut active = Vec::new();
        for context in Self::all()? {
            let (mut flags, mut is_active) = (0, 0);
            // SAFETY: the outputs are ours.
            unsafe {
                call!(
                    context.driver,
                    cuDevicePrimaryCtxGetState(context.device()?, &mut flags, &mut is_active)
                )
            }?;
            active.extend((is_active != 0).then_some(context));
        }
        Ok(active)
    }

    /// A context for work that belongs to no device: the caller's, or else one that is active.
    /// Starting a new one would take memory on its device.
    pub(super) fn any() -> Result<&'static Self> {
        let (active, mut current) = (Self::active()?, ptr::null_mut());
        // SAFETY: the output is ours.
        unsafe { call!(Driver::get()?, cuCtxGetCurrent(&mut current)) }?;
        for &context in &active {
            if context.handle()? == current {
                return Ok(context);
            }
        }
        active.first().copied().map_or_else(|| Self::of(0), Ok)
    }

    fn device(&self) -> Result<i32> {
        let mut device = 0;
        // SAFETY: the output is ours.
        unsafe { call!(self.driver, cuDeviceGet(&mut device, self.ordinal as i32)) }?;
        Ok(device)
    }

    pub(super) fn handle(&self) -> Result<Handle> {
        let mut handle = self.handle.load(Ordering::Acquire);
        if handle.is_null() {
            // SAFETY: the output is ours. Threads that race here get the same handle.
            unsafe { call!(self.driver, cuDevicePrimaryCtxRetain(&mut handle, self.device()?)) }?;
            self.handle.store(handle, Ordering::Release);
        }
        Ok(handle)
    }

    /// Makes this the thread's context until the guard is dropped.
    ///
    /// It also relaxes the thread's capture mode. Otherwise, allocating or polling an event would
    /// invalidate a graph capture that has nothing to do with us.
    pub(super) fn enter(&'static self) -> Result<Current> {
        const RELAXED: c_uint = 2;
        Driver::get()?; // Refuses in a forked child.
        // SAFETY: the handle is a live context.
        unsafe { call!(self.driver, cuCtxPushCurrent_v2(self.handle()?)) }?;
        let mut current = Current { context: self, capture_mode: None, thread: PhantomData };
        let mut mode = RELAXED;
        // SAFETY: the argument is ours.
        unsafe { call!(self.driver, cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        current.capture_mode = Some(mode);
        Ok(current)
    }
}

/// The proof that a context is current. Dropping it gives the thread back as it was.
pub(super) struct Current {
    pub context: &'static Context,
    capture_mode: Option<c_uint>,
    thread: PhantomData<*const ()>,
}

impl Current {
    pub(super) fn driver(&self) -> &'static Driver {
        self.context.driver
    }

    /// Waits for every stream of the context, whoever made it.
    pub(super) fn synchronize(&self) -> Result<()> {
        // SAFETY: a context is current.
        unsafe { call!(self.driver(), cuCtxSynchronize()) }
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        let api = &self.driver().api;
        // SAFETY: this undoes `enter` on its thread. It fails only when the driver is shutting down.
        unsafe {
            if let Some(mode) = &mut self.capture_mode {
                (api.cuThreadExchangeStreamCaptureMode)(mode);
            }
            (api.cuCtxPopCurrent_v2)(&mut ptr::null_mut());
        }
    }
}
