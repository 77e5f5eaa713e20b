//! Timing contenders in turn, and printing the result as Markdown.

use std::time::Instant;

/// `cargo bench` passes `--bench`. Without it, a benchmark only checks its results at small sizes.
pub fn is_full_run() -> bool {
    std::env::args().any(|argument| argument == "--bench")
}

/// The best time in seconds of each contender. They take turns, so that noise hits all alike.
pub fn best_times<const N: usize>(
    rounds: usize,
    mut contenders: [&mut dyn FnMut(); N],
) -> [f64; N] {
    let mut best = [f64::INFINITY; N];
    for _ in 0..if is_full_run() { rounds } else { 1 } {
        for (best, contender) in best.iter_mut().zip(&mut contenders) {
            let start = Instant::now();
            contender();
            *best = best.min(start.elapsed().as_secs_f64());
        }
    }
    best
}

pub fn print_header(columns: &[&str]) {
    println!("\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}
