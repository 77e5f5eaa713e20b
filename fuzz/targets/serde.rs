//! Any bytes as a serialised tensor, in a text format, a self-describing one and a bare one.

#![no_main]

use dlbridge::{Device, Tensor};
use libfuzzer_sys::fuzz_target;

struct Format {
    read: fn(&[u8]) -> Option<Tensor>,
    write: fn(&Tensor) -> Vec<u8>,
}

const FORMATS: [Format; 3] = [
    Format {
        read: |bytes| serde_json::from_slice(bytes).ok(),
        write: |tensor| serde_json::to_vec(tensor).unwrap(),
    },
    Format {
        read: |bytes| ciborium::from_reader(bytes).ok(),
        write: |tensor| {
            let mut bytes = Vec::new();
            ciborium::into_writer(tensor, &mut bytes).unwrap();
            bytes
        },
    },
    Format {
        read: |bytes| postcard::from_bytes(bytes).ok(),
        write: |tensor| postcard::to_allocvec(tensor).unwrap(),
    },
];

fuzz_target!(|bytes: &[u8]| {
    for mut tensor in FORMATS.iter().filter_map(|format| (format.read)(bytes)) {
        assert!(tensor.device() == Device::CPU && tensor.is_contiguous());
        assert!(tensor.get_mut().is_ok());
        assert!(tensor.nbytes() <= bytes.len(), "no element is invented");
        for view in [tensor.transposed(), tensor] {
            for Format { read, write } in FORMATS {
                let again = read(&write(&view)).expect("what was written can be read");
                assert_eq!(again.spec(), view.spec());
                assert_eq!(again.as_bytes().unwrap(), view.to_bytes().unwrap());
            }
        }
    }
});
