//! What a mistyped name may have meant.

/// Longer text is no slip of a name, and comparing it would take time.
const LONGEST: usize = 64;

/// The sentence that ends a message about an unknown name, or nothing.
pub(crate) fn did_you_mean(name: Option<impl AsRef<str>>) -> String {
    name.map(|name| format!(". Did you mean {:?}?", name.as_ref())).unwrap_or_default()
}

/// The one of `names` that `typed` is a nickname or a slip of, in either case. `nicknames` has each
/// name with those that people use for it. Of equally near names, the first wins.
pub(crate) fn nearest<'a>(
    typed: &str,
    names: impl IntoIterator<Item = &'a str>,
    nicknames: &[(&'a str, &[&str])],
) -> Option<&'a str> {
    if typed.len() > LONGEST {
        return None;
    }
    let typed = typed.trim().to_lowercase();
    if let Some((name, _)) = nicknames.iter().find(|(_, others)| others.contains(&&*typed)) {
        return Some(name);
    }
    // One edit makes another word of a short name, as "npu" of "cpu".
    let most_edits = match typed.len() {
        0..=3 => 0,
        4..=8 => 1,
        _ => 2,
    };
    (names.into_iter().filter(|name| name.len() <= LONGEST))
        .map(|name| (strsim::osa_distance(&typed, &name.to_lowercase()), name))
        .filter(|&(edits, _)| edits <= most_edits)
        .min_by_key(|&(edits, _)| edits)
        .map(|(_, name)| name)
}
