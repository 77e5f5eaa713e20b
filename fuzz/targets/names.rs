//! Any text as the name of a data type or a device, and any code as DLPack's form of one.

#![no_main]

use dlbridge::ffi::{DLDataType, DLDataTypeCode, DLDevice, DLDeviceType};
use dlbridge::{DType, Device, ErrorKind};
use libfuzzer_sys::fuzz_target;

fn check_dtype(dtype: DType) {
    assert_eq!(dtype.to_string().parse::<DType>().unwrap(), dtype);
    let raw = DLDataType::from(dtype);
    assert_eq!(DType::try_from(raw).unwrap(), dtype.unpadded());
    let bits = usize::from(raw.bits) * usize::from(raw.lanes);
    assert_ne!(bits, 0);
    assert_eq!(dtype.bits(), if dtype.is_padded() { bits.div_ceil(8) * 8 } else { bits });
}

fn check_device(device: Device) {
    assert_eq!(device.to_string().parse::<Device>().unwrap(), device);
    assert_eq!(Device::try_from(DLDevice::from(device)).unwrap(), device);
}

fn check_name(name: &str) {
    match name.parse::<DType>() {
        Ok(dtype) => {
            check_dtype(dtype);
            // The only other spellings add or drop an underscore, or name the one lane of a scalar.
            let plain = |name: &str| name.replace('_', "");
            let (given, printed) = (plain(name), plain(&dtype.to_string()));
            let with_lane = printed.strip_suffix("padded").map(|lane| format!("{lane}x1padded"));
            let with_lane = with_lane.unwrap_or(format!("{printed}x1"));
            assert!(given == printed || dtype.lanes() == 1 && given == with_lane);
        }
        Err(error) => {
            assert!(matches!(error.kind(), ErrorKind::UnknownDType { .. }));
            assert!(!error.to_string().contains(char::is_control), "{error:?}");
        }
    }
    match name.parse::<Device>() {
        Ok(device) => {
            check_device(device);
            assert_eq!(name.split(':').next(), Some(device.kind().name()));
        }
        Err(error) => {
            assert!(matches!(error.kind(), ErrorKind::UnknownDevice { .. }));
            assert!(!error.to_string().contains(char::is_control), "{error:?}");
        }
    }
}

fuzz_target!(|bytes: &[u8]| {
    check_name(&String::from_utf8_lossy(bytes));
    if let [code, bits, low, high, ..] = *bytes {
        let raw = DLDataType::new(DLDataTypeCode(code), bits, u16::from_le_bytes([low, high]));
        if let Ok(dtype) = DType::try_from(raw) {
            assert_eq!(DLDataType::from(dtype), raw);
            check_dtype(dtype);
            check_dtype(dtype.padded());
        }
        let device_id = i32::from_le_bytes([bits, 0, low, high]);
        let raw = DLDevice { device_type: DLDeviceType(code.into()), device_id };
        Device::try_from(raw).into_iter().for_each(check_device);
    }
});
