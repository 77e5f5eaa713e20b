//! Every data type and device of DLPack 1.4.

use dlbridge::ffi::{DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DlpackFlags};
use dlbridge::{DType, Device, DeviceKind, Index, Tensor};

use crate::support::producer::{ABIS, Abi, import, unreadable};
use crate::support::{assert_fails, dtype};

/// Each name, with DLPack's code and bits.
#[rustfmt::skip]
const SCALARS: &[(&str, u8, u8)] = &[
    ("int1", 0, 1), ("int2", 0, 2), ("int4", 0, 4),
    ("int8", 0, 8), ("int16", 0, 16), ("int32", 0, 32), ("int64", 0, 64),
    ("uint1", 1, 1), ("uint2", 1, 2), ("uint4", 1, 4),
    ("uint8", 1, 8), ("uint16", 1, 16), ("uint32", 1, 32), ("uint64", 1, 64),
    ("float16", 2, 16), ("float32", 2, 32), ("float64", 2, 64),
    ("handle8", 3, 8), ("handle16", 3, 16), ("handle32", 3, 32), ("handle64", 3, 64),
    ("handle128", 3, 128), ("bfloat16", 4, 16),
    ("complex32", 5, 32), ("complex64", 5, 64), ("complex128", 5, 128), ("bool", 6, 8),
    ("float8_e3m4", 7, 8), ("float8_e4m3", 8, 8), ("float8_e4m3b11fnuz", 9, 8),
    ("float8_e4m3fn", 10, 8), ("float8_e4m3fnuz", 11, 8), ("float8_e5m2", 12, 8),
    ("float8_e5m2fnuz", 13, 8), ("float8_e8m0fnu", 14, 8),
    ("float6_e2m3fn", 15, 6), ("float6_e3m2fn", 16, 6), ("float4_e2m1fn", 17, 4),
    ("bcomplex32", 18, 32),
];

pub fn names() -> impl Iterator<Item = &'static str> {
    SCALARS.iter().map(|&(name, ..)| name)
}

#[test]
fn exactly_the_listed_codes_are_dtypes() {
    for (code, bits) in (0..=255).flat_map(|code| (0..=255).map(move |bits| (code, bits))) {
        let listed = SCALARS.iter().find(|entry| (entry.1, entry.2) == (code, bits));
        let found = DType::try_from(DLDataType::new(DLDataTypeCode(code), bits, 1)).ok();
        assert_eq!(found.map(|dtype| dtype.to_string()).as_deref(), listed.map(|entry| entry.0));
    }
}

#[test]
fn every_dtype_survives_its_name_and_an_exchange() {
    for (&(name, code, bits), lanes) in
        SCALARS.iter().flat_map(|entry| [1, 2, 3, 65535].map(|lanes| (entry, lanes)))
    {
        let packed = dtype(name).with_lanes(lanes).unwrap();
        assert_eq!(packed.bits(), usize::from(bits) * usize::from(lanes));
        for form in [packed, packed.padded()] {
            assert_eq!(dtype(&form.to_string()), form);
            let tensor = Tensor::zeros(&[3], form).unwrap();
            assert_eq!(tensor.nbytes(), (3 * form.bits()).div_ceil(8));

            // SAFETY: the export is live, and the release gives it back.
            let back = unsafe {
                let managed = tensor.into_dlpack();
                let (raw, flags) = (managed.as_ref().dl_tensor, managed.as_ref().flags);
                assert_eq!(raw.dtype, DLDataType::new(DLDataTypeCode(code), bits, lanes));
                assert_eq!(flags.contains(DlpackFlags::IS_SUBBYTE_TYPE_PADDED), form != packed);
                let export = Tensor::from_dlpack(managed.as_ptr()).unwrap();
                Tensor::from_foreign(&raw, flags, || drop(export)).unwrap()
            };
            assert_eq!(back.dtype(), form);
        }
    }
}

#[test]
fn nonsense_names_are_refused() {
    for name in [
        "",
        "float",
        "float32x0",
        "float32x+2",
        "float32x65536",
        "float32_padded",
        "int8x",
        " int8",
    ] {
        assert_fails!(name.parse::<DType>(), UnknownDType { .. });
    }
    for name in ["", "gpu", "cuda:", "cuda:-1", "cuda:+1", "cuda:0:0", "cuda:2147483648"] {
        assert_fails!(name.parse::<Device>(), UnknownDevice { .. });
    }
    assert_fails!(DType::F32.with_lanes(0), InvalidArgument { .. });
}

#[test]
fn a_mistyped_name_is_told_the_nearest() {
    let about_dtype = |name: &str| name.parse::<DType>().unwrap_err().to_string();
    assert!(about_dtype("flaot32").ends_with(r#". Did you mean "float32"?"#));
    assert!(about_dtype("bf16").ends_with(r#". Did you mean "bfloat16"?"#));
    assert!(!about_dtype("string").contains("Did you mean"));
    let about_device = "gpu:1".parse::<Device>().unwrap_err().to_string();
    assert!(about_device.ends_with(r#". Did you mean "cuda:1"?"#));
}

#[test]
fn one_unsigned_bit_is_a_bool_in_the_legacy_abi_only() {
    for (abi, expected) in [(Abi::Legacy, DType::BOOL), (Abi::Versioned, DType::U1)] {
        let (tensor, _) = import(abi, |managed| managed.dl_tensor.dtype = DType::U1.into());
        assert_eq!(tensor.unwrap().dtype(), expected);
    }
    for unsayable in [DType::U1, DType::I4.padded()] {
        assert_fails!(
            Tensor::zeros(&[8], unsayable).unwrap().to_dlpack_legacy(),
            NotExchangeable { .. }
        );
    }
}

#[test]
fn every_device_is_imported_viewed_and_exported() {
    for (code, abi) in (0..40).flat_map(|code| ABIS.map(|abi| (code, abi))) {
        let raw =
            DLDevice { device_type: DLDeviceType(code), device_id: if code == 1 { 0 } else { 3 } };
        let (tensor, _) = import(abi, |managed| managed.dl_tensor.device = raw);
        assert_eq!(tensor.is_ok(), matches!(code, 1..=4 | 7..=21), "type {code}");
        let Ok(tensor) = tensor else { continue };
        assert_eq!(tensor.device().to_string().parse::<Device>().unwrap(), tensor.device());

        let row = tensor.slice(&[Index::At(1)]).unwrap();
        let exported = row.as_dl_tensor();
        assert_eq!(
            (exported.device.device_type.0, exported.device.device_id),
            (code, raw.device_id)
        );
        assert_eq!(
            exported.data.addr() + exported.byte_offset as usize,
            tensor.data_ptr().addr() + 12
        );
    }
}

#[test]
fn an_opaque_handle_is_never_offset() {
    for kind in [DeviceKind::OpenCl, DeviceKind::Vulkan, DeviceKind::Metal, DeviceKind::WebGpu] {
        let tensor = unreadable(Device::new(kind, 0), &[4, 5], 64);
        let flipped = tensor.slice(&[Index::step(-1)]).unwrap();
        let corner = flipped.slice(&[Index::At(2), Index::At(1)]).unwrap();
        for (view, elements) in [(&tensor, 0), (&flipped, 15), (&corner, 6)] {
            assert_eq!((view.data_ptr().addr(), view.byte_offset()), (0x1000, 64 + 4 * elements));
        }
    }
}

#[test]
fn only_reading_needs_the_host() {
    let tensor = unreadable(Device::new(DeviceKind::Rocm, 1), &[1], 16);
    assert_eq!((tensor.data_ptr().addr(), tensor.byte_offset()), (0x1010, 0));
    assert_fails!(tensor.as_slice::<f32>(), NotOnHost { .. });
    assert_fails!(tensor.as_bytes(), NotOnHost { .. });
    assert_fails!(tensor.item::<f32>(), NotOnHost { .. });
    assert_fails!(tensor.iter::<f32>(), NotOnHost { .. });
    assert_fails!(tensor.scalar(&[0]), NotOnHost { .. });
    assert_fails!(tensor.to(Device::CPU), UnreachableDevice { .. });
    assert_eq!(tensor.to_string(), "Tensor(..., shape=[1], dtype=float32, device=rocm:1)");
}
