//! A body of `multipart/form-data`, with which providers take files.

use bytes::Bytes;
use uuid::Uuid;

pub struct Multipart {
    /// Random, so that no content can hold it.
    boundary: String,
    body: Vec<u8>,
}

impl Default for Multipart {
    fn default() -> Self {
        Self::new()
    }
}

impl Multipart {
    pub fn new() -> Self {
        Self { boundary: Uuid::new_v4().simple().to_string(), body: Vec::new() }
    }

    pub fn text(self, name: &str, value: &str) -> Self {
        self.part(name, "", value.as_bytes())
    }

    pub fn file(self, name: &str, filename: &str, content_type: &str, content: &[u8]) -> Self {
        let content_type = content_type.replace(char::is_control, "");
        self.part(name, &format!("; filename={}\r\nContent-Type: {content_type}", quoted(filename)), content)
    }

    /// The request's `content-type`, and its body.
    pub fn finish(mut self) -> (String, Bytes) {
        self.body.extend(format!("--{}--\r\n", self.boundary).as_bytes());
        (format!("multipart/form-data; boundary={}", self.boundary), self.body.into())
    }

    fn part(mut self, name: &str, more: &str, content: &[u8]) -> Self {
        let head =
            format!("--{}\r\nContent-Disposition: form-data; name={}{more}\r\n\r\n", self.boundary, quoted(name));
        // With room for what follows, so that a large file is not copied again.
        self.body.reserve(head.len() + content.len() + 1024);
        for bytes in [head.as_bytes(), content, b"\r\n"] {
            self.body.extend(bytes);
        }
        self
    }
}

/// Escapes as browsers do, and a backslash too, which some servers take for an escape.
fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('"', "%22").replace('\\', "%5C").replace('\r', "%0D").replace('\n', "%0A"))
}

#[cfg(test)]
mod tests {
    use mail_parser::{MessageParser, MimeHeaders};

    use super::*;

    #[test]
    fn no_name_can_leave_its_header() {
        let form = Multipart::new().text("chat", "7").file("file", "é\"\r\nX: y.bin", "image/png\r\nX: y", b"\0\r\n--");
        let (content_type, body) = form.finish();
        let whole = [format!("Content-Type: {content_type}\r\n\r\n").as_bytes(), &body].concat();
        let parts = MessageParser::default().parse(&whole).unwrap().parts;
        assert_eq!((parts.len(), parts[1].contents(), parts[2].contents()), (3, &b"7"[..], &b"\0\r\n--"[..]));
        assert_eq!((parts[2].headers.len(), parts[2].attachment_name()), (2, Some("é%22%0D%0AX: y.bin")));
    }
}
