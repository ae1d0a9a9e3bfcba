//! The byte order mark with which some editors begin a UTF-8 file.

pub const MARK: &str = "\u{feff}";

pub fn strip_bytes(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(MARK.as_bytes()).unwrap_or(bytes)
}

pub fn strip(text: &str) -> &str {
    &text[text.len() - strip_bytes(text.as_bytes()).len()..]
}
