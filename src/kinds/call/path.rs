//! A message's `path`, which must stay below the destination's `url` however a server reads it.

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

/// What a path cannot hold as it is. `%` is left, so that a caller can put `%2F` within a segment.
const UNFIT: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'#')
    .add(b'<')
    .add(b'>')
    .add(b'\\')
    .add(b'^')
    .add(b'`')
    .add(b'{')
    .add(b'|')
    .add(b'}');
/// Each gateway on the way may decode a path once more.
const DECODINGS: usize = 4;

/// The path as it is sent: empty, or beginning with `/`.
pub fn encode(path: &str) -> Result<String, String> {
    let has_scheme = path.split('/').next().is_some_and(|first| first.ends_with(':')) && path.contains("//");
    if has_scheme || path.replace('\\', "/").starts_with("//") {
        return Err("expected a path below the destination's `url`, not a whole address".into());
    }
    let decoded = (0..DECODINGS).fold(path.to_owned(), |path, _| percent_decode_str(&path).decode_utf8_lossy().into());
    if decoded.contains(char::is_control) {
        return Err("it holds a line break or another control character".into());
    }
    // Some servers take a backslash for a slash, and end a segment at any of these.
    let names = decoded.split(['/', '\\']).filter_map(|segment| segment.split([';', '?', '#']).next());
    if names.map(str::trim).any(|name| name == "." || name == "..") {
        return Err("a segment `.` or `..` could leave the destination's `url`".into());
    }
    let slash = if path.is_empty() || path.starts_with('/') { "" } else { "/" };
    Ok(format!("{slash}{}", utf8_percent_encode(path, UNFIT)))
}
