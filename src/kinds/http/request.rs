//! A request, written straight into the bytes that will be sent.

use bytes::buf::Chain;
use bytes::{Buf, Bytes};
use hyper::Method;

/// A body up to this size joins the head, since one plain write is the cheapest. A larger one is not copied.
const SMALL_BODY: usize = 16 << 10;

/// Begun by [`Client::request`](super::Client::request).
pub struct Request {
    head: Vec<u8>,
    has_body: bool,
    /// Whether no text in it could end its line.
    is_sound: bool,
}

impl Request {
    /// `headers` are whole lines, already checked.
    pub(super) fn new(method: Method, target: &str, headers: &[u8]) -> Self {
        let is_sound = target.starts_with('/') && target.bytes().all(|byte| byte.is_ascii_graphic());
        let mut request = Self { head: Vec::with_capacity(1024), has_body: method != Method::GET, is_sound };
        request.put([method.as_str(), " ", target, " HTTP/1.1\r\n"]);
        request.head.extend(headers);
        request
    }

    /// Adds a header that differs from one request to the next.
    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        self.is_sound &= !value.bytes().any(|byte| byte.is_ascii_control());
        self.put([name, ": ", value, "\r\n"]);
        self
    }

    pub(super) fn finish(mut self, mut body: Bytes) -> Option<Chain<Bytes, Bytes>> {
        if self.has_body {
            self = self.header("content-length", itoa::Buffer::new().format(body.len()));
        }
        self.put(["\r\n"]);
        if body.len() <= SMALL_BODY {
            self.head.extend(&*std::mem::take(&mut body));
        }
        self.is_sound.then(|| Bytes::from(self.head).chain(body))
    }

    fn put<const N: usize>(&mut self, texts: [&str; N]) {
        texts.iter().for_each(|text| self.head.extend(text.as_bytes()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(target: &str, value: &str, body: &[u8]) -> Option<Bytes> {
        let request = Request::new(Method::POST, target, b"host: h\r\n").header("id", value);
        request.finish(Bytes::copy_from_slice(body)).map(|mut bytes| bytes.copy_to_bytes(bytes.remaining()))
    }

    #[test]
    fn a_body_of_any_size_follows_its_length() {
        for length in [0, 2, SMALL_BODY, SMALL_BODY + 1] {
            let body = "x".repeat(length);
            let expected =
                format!("POST /a?b HTTP/1.1\r\nhost: h\r\nid: 1 2\r\ncontent-length: {length}\r\n\r\n{body}");
            assert_eq!(written("/a?b", "1 2", body.as_bytes()).unwrap(), expected);
        }
    }

    #[test]
    fn no_text_can_end_its_line() {
        for (target, value) in [("/a b", ""), ("/a\r\n", ""), ("", ""), ("/é", ""), ("/", "1\r\nx: y"), ("/", "1\n")] {
            assert_eq!(written(target, value, b""), None, "{target:?} {value:?}");
        }
    }
}
