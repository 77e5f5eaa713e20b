//! The manual's blocks on other crates, which `build.rs` turns into tests.
#![cfg(test)]

use std::process::Termination;

include!(concat!(env!("OUT_DIR"), "/blocks.rs"));
