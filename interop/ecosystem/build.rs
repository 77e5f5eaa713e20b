//! Makes a test of each block under "Other crates" in the manual.

use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

const PAGE: &str = "../../docs/rust.md";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={PAGE}");
    let page = fs::read_to_string(PAGE)?;
    let section = page.split("\n## ").find(|section| section.starts_with("Other crates\n"));
    let section = section.ok_or("the manual has no section \"Other crates\"")?;

    let (mut tests, mut count) = (String::new(), 0);
    for topic in section.split("\n### ").skip(1) {
        let name = topic.lines().next().unwrap_or_default().replace('-', "_");
        for (number, rest) in topic.split("```rust,ignore\n").skip(1).enumerate() {
            let (block, _) = rest.split_once("```").ok_or("a block has no end")?;
            writeln!(tests, "#[test]\nfn {name}_{number}() -> impl Termination {{\n{block}}}")?;
            count += 1;
        }
    }
    if count == 0 || count * 2 != section.matches("```").count() {
        return Err("each block must be marked `rust,ignore`, under its crate's heading".into());
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("blocks.rs"), tests)?)
}
