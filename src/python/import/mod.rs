//! Any Python object as a [`Imported`].

mod array_method;
mod columns;
mod masks;
mod nested;
mod tables;

use std::cell::Cell;

use pyo3::exceptions::{PyAttributeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyString};

use super::downcast::Downcast;
use super::frameworks::{ArrayType, Habit, Masks, Route, catalogue};
use super::object::PyTensor;
use super::protocols::{Copies, Options, buffer, capsule, dlpack, interface, numpy, unless_copied};
use super::values::arguments;
use super::values::errors::{not_a_producer, raise, refusal, wrong_type};
use super::values::nesting::Level;
use super::work::into_plain_tensor;
use super::{owner, transport};
use crate::handover::{Imported, Sharing};
use crate::py_once::intern;
use crate::{CopyMode, DType, Device, Request, Scalar};

/// A framework's tensor, a DLPack producer or a bare capsule.
#[inline]
pub(super) fn producer(object: &Bound<'_, PyAny>, options: Options) -> PyResult<Imported> {
    take(object, options, |object, kind, options| {
        by_to_dlpack(object, kind, options)?.ok_or_else(|| not_a_producer(object))
    })
}

/// The method that producers had before `__dlpack__`, and that some still have alone.
#[cold]
fn by_to_dlpack(
    object: &Bound<'_, PyAny>,
    kind: &ArrayType,
    options: Options,
) -> PyResult<Option<Imported>> {
    let Some(method) = object.getattr_opt(intern!(object.py(), "to_dlpack"))? else {
        return Ok(None);
    };
    let take = || {
        let tensor = capsule::consume(&method.call0()?)?;
        Ok(owner::also_holding(tensor, owner::callback_holding(object.clone()))?.into())
    };
    let source = match options.copies {
        Copies::Allowed => take()?,
        _ => unless_copied(take()?, "the object's to_dlpack gives only a copy", take),
    };
    ordered(object, kind, source, options).map(Some)
}

/// The copy on `device` that a producer makes itself.
pub(super) fn with_device(
    object: &Bound<'_, PyAny>,
    stream: Option<isize>,
    device: Device,
) -> PyResult<Imported> {
    Ok(dlpack::take_to(object, stream, device)?.copied("the producer has copied it to that device"))
}

/// Anything that has elements: a producer, a buffer, an array interface, numbers or nested lists.
#[inline]
pub(super) fn array_like(object: &Bound<'_, PyAny>, options: Options) -> PyResult<Imported> {
    take(object, options, without_dlpack)
}

/// `then` of what [`array_like`] gives for `object`, whose kind this is. A NumPy array gets there in
/// registers.
#[inline]
pub(super) fn with_array_like<T>(
    object: &Bound<'_, PyAny>,
    kind: &ArrayType,
    options: Options,
    then: impl FnOnce(PyResult<Imported>) -> T,
) -> T {
    #[inline(never)]
    fn any_other(object: &Bound<'_, PyAny>, options: Options) -> PyResult<Imported> {
        array_like(object, options)
    }
    match (kind.route, kind.is_customised) {
        (Some(Route::NumPy), false) if kind.masks == Masks::Nowhere => then(take_numpy(object)),
        _ => then(any_other(object, options)),
    }
}

#[inline(always)]
fn take_numpy(array: &Bound<'_, PyAny>) -> PyResult<Imported> {
    numpy::Api::get(array.py())?.take(array)
}

/// Takes a producer, or leaves any other object to `otherwise`.
#[inline(always)]
fn take<T: From<Imported>>(
    object: &Bound<'_, PyAny>,
    options: Options,
    otherwise: fn(&Bound<'_, PyAny>, &ArrayType, Options) -> PyResult<T>,
) -> PyResult<T> {
    if let Some(ours) = object.if_exactly::<PyTensor>() {
        return Ok(Imported::from(ours.get().tensor().clone()).into());
    }
    let kind = ArrayType::of(object)?;
    if kind.masks != Masks::Nowhere {
        masks::require_none(object, kind.masks)?;
    }
    let source = match kind.route {
        Some(Route::NumPy) if !kind.is_customised => return take_numpy(object).map(T::from),
        Some(Route::NumPy) => kind.import_by_dlpack(object, options)?,
        Some(Route::Framework | Route::Scalar) => {
            kind.framework.expect("the route is one of its own").import(object, kind, options)?
        }
        Some(Route::Registered) => return take_stand_in(object, options).map(T::from),
        Some(Route::Refused { what, remedy, .. }) => {
            return Err(refusal(format!("DLPack cannot describe {what}; {remedy}")));
        }
        None if object.is_exact_instance_of::<PyCapsule>() => capsule::consume(object)?.into(),
        None if kind.exporter().is_some()
            || kind.habit != Habit::Unknown
            || has_dlpack(object)? =>
        {
            match kind.import_by_dlpack(object, options) {
                Ok(source) => source,
                // Other objects of its type have had `__dlpack__`, so this one was not asked first.
                Err(error)
                    if error.is_instance_of::<PyAttributeError>(object.py())
                        && kind.exporter().is_none()
                        && !has_dlpack(object)? =>
                {
                    return otherwise(object, kind, options);
                }
                Err(error) => columns::after_failure(object, options, error)?,
            }
        }
        Some(Route::Table(_)) if kind.is_customised => kind.import_by_dlpack(object, options)?,
        None | Some(Route::Table(_)) => return otherwise(object, kind, options),
    };
    ordered(object, kind, source, options).map(T::from)
}

fn has_dlpack(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    // Before Python 3.13, a missing attribute costs an exception.
    Ok(!nested::is_builtin_value(object) && object.hasattr(intern!(object.py(), "__dlpack__"))?)
}

#[inline(always)]
fn ordered(
    object: &Bound<'_, PyAny>,
    kind: &ArrayType,
    mut source: Imported,
    options: Options,
) -> PyResult<Imported> {
    if source.tensor.device() != Device::CPU {
        if !source.tensor.device().is_reachable() && !object.is_exact_instance_of::<PyCapsule>() {
            let alias = kind.framework.and_then(|framework| framework.alias_of(object));
            source.tensor = transport::with_origin(alias.as_ref().unwrap_or(object), source.tensor);
        }
        kind.order_import(object, &source, options.stream)?;
    }
    Ok(source)
}

/// Takes what a registered function gives for `object`.
fn take_stand_in(object: &Bound<'_, PyAny>, options: Options) -> PyResult<Imported> {
    let _level = Level::enter("registered sources")?;
    let unknown = || wrong_type(object, "an instance of a registered class");
    let (_, function) = catalogue::registered_for(object).ok_or_else(unknown)?;
    let take = |options| {
        let stand_in = function.call1((object,))?;
        if stand_in.is_instance(&object.get_type())? && stand_in.hasattr("__dlpack__")? {
            let source = dlpack::take(&stand_in, options)?;
            return ordered(&stand_in, ArrayType::of(&stand_in)?, source, options);
        }
        array_like(&stand_in, options)
    };
    let mut source = take(options);
    if options.copies != Copies::Allowed {
        let again = || take(Options { copies: Copies::Allowed, ..options });
        source = source
            .map(|source| unless_copied(source, "the registered function gives a copy", again));
    }
    source
}

fn without_dlpack(
    object: &Bound<'_, PyAny>,
    kind: &ArrayType,
    options: Options,
) -> PyResult<Imported> {
    let _level = Level::enter("array methods")?;
    // `str` and `bytes` are sequences too, and so is many an array, so other sequences come last.
    if !nested::is_plain_value(object)
        && let Some(source) = by_other_protocols(object, kind, options)?
    {
        return Ok(source);
    }
    nested::from_values(object, options)
}

/// `None` if the object has none of them.
fn by_other_protocols(
    object: &Bound<'_, PyAny>,
    kind: &ArrayType,
    options: Options,
) -> PyResult<Option<Imported>> {
    let (py, host_interface) = (object.py(), intern!(object.py(), "__array_interface__"));
    let checked = |reason, take: &dyn Fn() -> PyResult<Imported>| {
        let source = take()?;
        let matters = options.copies != Copies::Allowed || source.dtype() == DType::BOOL;
        PyResult::Ok(if matters { unless_copied(source, reason, take) } else { source })
    };
    let source = if let Some(Route::Table(library)) = kind.route {
        tables::take(object, library.bind(py), options)?
    } else if object.is_instance_of::<PyString>() {
        return Err(refusal("DLPack cannot describe a string; encode it as bytes first"));
    } else if let Some(description) =
        object.getattr_opt(intern!(py, "__cuda_array_interface__")).transpose()
    {
        let source = description.and_then(|it| interface::take_cuda(object, &it, None));
        ordered(
            object,
            kind,
            source.or_else(|it| columns::after_failure(object, options, it))?,
            options,
        )?
    } else if buffer::is_buffer(object) {
        checked("the object's buffer is a copy", &|| buffer::take(object))?
    } else if let Some(description) = object.getattr_opt(host_interface)? {
        let first = Cell::new(Some(description));
        checked("the object's __array_interface__ gives only a copy", &|| {
            let description = first.take().map_or_else(|| object.getattr(host_interface), Ok)?;
            interface::take_host(object, &description)
        })?
    } else if object.hasattr(intern!(py, "__array__"))? {
        array_method::take(object, options).or_else(|error| {
            ordered(object, kind, columns::after_failure(object, options, error)?, options)
        })?
    } else if let Some(column) = columns::take(object, options)? {
        return ordered(object, kind, column, options).map(Some);
    } else {
        return by_to_dlpack(object, kind, options);
    };
    // Every copy has its bools as 0 or 1, also one that a producer such as Pillow has made.
    if let (Sharing::Copied(reason), DType::BOOL) = (source.sharing(), source.dtype())
        && options.copies != Copies::Forbidden
        && !options.foresees()
    {
        let copy =
            into_plain_tensor(py, source.tensor.into(), Request::new().copy(CopyMode::Always))?;
        return Ok(Some(Imported::from(copy).copied(reason)));
    }
    Ok(Some(source))
}

/// Like [`array_like`], but `None` for a number, a sequence or anything else without memory.
fn array(object: &Bound<'_, PyAny>, options: Options) -> PyResult<Option<Imported>> {
    take(object, options, by_other_protocols)
}

/// A Python number, or the value of a 0-d array.
pub(super) fn scalar(object: &Bound<'_, PyAny>) -> PyResult<Scalar> {
    if let Some(value) = arguments::number(object)? {
        return Ok(value);
    }
    let source = array_like(object, Options::default())?;
    if let shape @ [_, ..] = source.tensor.shape() {
        return Err(raise::<PyValueError>(format!(
            "got an array of shape {shape:?} in the place of a number; pass a number"
        )));
    }
    Ok(into_plain_tensor(object.py(), source, Request::new().device(Device::CPU))?.scalar(&[])?)
}
