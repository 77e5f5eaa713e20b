//! Packed items to and from one byte each. Positions and steps count bits from `base`.

use super::moves::with_known_size;

/// Eight adjacent items fill as many bytes as one has bits, so they move as one word.
macro_rules! with_known_width {
    ($bits:ident => $body:expr) => {
        with_known_size!($bits => $body; 1 2 4 6)
    };
}

/// How many leading items can move eight at a time.
fn grouped(position: isize, step: isize, bits: usize, count: usize) -> usize {
    if step == bits as isize && position % 8 == 0 { count - count % 8 } else { 0 }
}

/// # Safety
/// The items must be readable, and `dst` must have room for `count` bytes.
pub(super) unsafe fn unpack(
    base: *const u8,
    position: isize,
    step: isize,
    bits: usize,
    dst: *mut u8,
    count: usize,
) {
    let grouped = grouped(position, step, bits, count);
    // SAFETY: only bytes that hold one of the items are read.
    unsafe {
        with_known_width!(bits => for group in 0..grouped / 8 {
            let mut word = [0; 8];
            base.offset(position >> 3).add(group * bits).copy_to_nonoverlapping(word.as_mut_ptr(), bits);
            let mut word = u64::from_le_bytes(word);
            // Halves, then quarters, then single items move apart.
            for (items, ones) in [(4, 1), (2, 0x1_0000_0001), (1, 0x1_0001_0001_0001u64)] {
                let low = ((1 << (items * bits)) - 1) * ones;
                word = word & low | (word >> (items * bits) & low) << (items * 8);
            }
            dst.add(group * 8).cast::<[u8; 8]>().write(word.to_le_bytes());
        });
        for at in grouped..count {
            let position = position + at as isize * step;
            let (byte, shift) = (base.offset(position >> 3), position as usize % 8);
            let high = if shift + bits > 8 { byte.add(1).read() } else { 0 };
            dst.add(at).write(
                (u16::from_le_bytes([byte.read(), high]) >> shift) as u8 & ((1 << bits) - 1),
            );
        }
    }
}

/// # Safety
/// `src` must hold `count` bytes. The bytes that hold the items must be initialised and writable,
/// and no other thread may use them.
pub(super) unsafe fn pack(
    src: *const u8,
    base: *mut u8,
    position: isize,
    step: isize,
    bits: usize,
    count: usize,
) {
    let grouped = grouped(position, step, bits, count);
    // SAFETY: only bytes that hold one of the items are touched.
    unsafe {
        with_known_width!(bits => for group in 0..grouped / 8 {
            let mut word = u64::from_le_bytes(src.add(group * 8).cast::<[u8; 8]>().read());
            for (items, ones) in [(1, 0x1_0001_0001_0001u64), (2, 0x1_0000_0001), (4, 1)] {
                let low = ((1 << (items * bits)) - 1) * ones;
                word = word & low | (word >> (items * 8) & low) << (items * bits);
            }
            let word = word.to_le_bytes();
            word.as_ptr().copy_to_nonoverlapping(base.offset(position >> 3).add(group * bits), bits);
        });
        for at in grouped..count {
            let position = position + at as isize * step;
            let (byte, shift) = (base.offset(position >> 3), position as usize % 8);
            let mask = ((1u16 << bits) - 1) << shift;
            let value = u16::from(src.add(at).read()) << shift & mask;
            byte.write(byte.read() & !mask as u8 | value as u8);
            if shift + bits > 8 {
                byte.add(1).write(byte.add(1).read() & !(mask >> 8) as u8 | (value >> 8) as u8);
            }
        }
    }
}
