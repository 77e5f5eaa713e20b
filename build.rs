//! Takes the docstrings out of the Python stub, so that `help()` and editors show one text.
//!
//! Each goes to a file whose path is in a variable such as `DOC_convert` or `DOC_Tensor_reshape`.

use std::path::Path;
use std::{env, fs, io};

const STUB: &str = "python/dlbridge/_native.pyi";
const QUOTES: &str = r#"""""#;

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_PYTHON").is_none() {
        return Ok(());
    }
    println!("cargo::rerun-if-changed={STUB}");
    let folder = env::var_os("OUT_DIR").expect("cargo sets it");
    for (name, text) in docstrings(&fs::read_to_string(STUB)?) {
        let path = Path::new(&folder).join(format!("{name}.txt"));
        fs::write(&path, text)?;
        println!("cargo::rustc-env=DOC_{name}={}", path.display());
    }
    Ok(())
}

/// The name and the unindented text of each docstring, in a stub as ruff formats it.
fn docstrings(stub: &str) -> Vec<(String, String)> {
    let (mut found, mut class, mut name) = (Vec::new(), "", String::new());
    let mut lines = stub.lines();
    while let Some(line) = lines.next() {
        if let Some(defined) = name_after("class ", line) {
            (class, name) = (defined, defined.into());
        } else if let Some(function) = name_after("def ", line) {
            name = function.into();
        } else if let Some(method) = name_after("    def ", line) {
            name = format!("{class}_{method}");
        } else if let Some((indent, first_line)) = line.split_once(QUOTES) {
            let mut text = first_line.to_string();
            while !text.ends_with(QUOTES) {
                let line = lines.next().expect("the docstring is closed");
                text = text + "\n" + line.strip_prefix(indent).unwrap_or(line);
            }
            found.push((name.clone(), text.trim_end_matches(QUOTES).trim_end().into()));
        }
    }
    found
}

fn name_after<'a>(keyword: &str, line: &'a str) -> Option<&'a str> {
    line.strip_prefix(keyword)?.split(['(', ':']).next()
}
