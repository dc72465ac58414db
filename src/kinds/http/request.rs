//! A request's head, put together before the claim.

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{CONTENT_LENGTH, HeaderMap, HeaderName, HeaderValue};
use hyper::{Method, Uri};

/// Begun by [`Client::request`](super::Client::request).
pub struct Request {
    method: Method,
    /// `None` once any text in the request has proved unfit for its place.
    target: Option<Uri>,
    pub(super) headers: HeaderMap,
    pub(super) keep: Option<usize>,
}

impl Request {
    pub(super) fn new(method: Method, target: Option<Uri>, common: &HeaderMap) -> Self {
        // A clone would have no room for the request's own, and would grow twice.
        let mut headers = HeaderMap::with_capacity(common.len() + 5);
        headers.extend(common.iter().map(|(name, value)| (name.clone(), value.clone())));
        Self { method, target, headers, keep: None }
    }

    /// Sets a header that differs from one request to the next. It replaces the client's, such as `content-type`.
    pub fn header(self, name: &str, value: &str) -> Self {
        match HeaderName::try_from(name) {
            Ok(name) => self.known_header(name, value),
            Err(_) => Self { target: None, ..self },
        }
    }

    /// The same for a name that is known beforehand, and so need not be read each time.
    pub(crate) fn known_header(mut self, name: HeaderName, value: &str) -> Self {
        match HeaderValue::try_from(value) {
            Ok(value) => drop(self.headers.insert(name, value)),
            Err(_) => self.target = None,
        }
        self
    }

    /// Leaves out one of the client's headers.
    pub fn without(mut self, name: &str) -> Self {
        self.headers.remove(name);
        self
    }

    /// Sets how much of the reply's body is kept.
    pub fn keep(self, bytes: usize) -> Self {
        Self { keep: Some(bytes), ..self }
    }

    pub(super) fn finish(mut self, body: Bytes) -> Option<hyper::Request<Full<Bytes>>> {
        // hyper states no length for an empty body, which many servers answer with 411.
        if body.is_empty() && !self.method.is_safe() {
            self.headers.insert(CONTENT_LENGTH, 0.into());
        }
        let mut request = hyper::Request::new(Full::new(body));
        (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) = (self.method, self.target?, self.headers);
        Some(request)
    }
}

/// What a request's first line names. `origin` is empty unless a proxy must be told it.
pub(super) fn target(origin: &str, path: &str) -> Option<Uri> {
    let is_sound = path.starts_with('/') && path.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'#');
    is_sound.then(|| [origin, path].concat().try_into().ok())?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_text_can_end_its_line() {
        let is_formed = |path, value| {
            let request = Request::new(Method::POST, target("", path), &HeaderMap::new());
            request.header("X-Id", value).finish(Bytes::new()).is_some()
        };
        assert!(is_formed("/a?b", "1 2"));
        for (path, value) in [("/a b", ""), ("/a\r\n", ""), ("", ""), ("/é", ""), ("/", "1\r\nx: y"), ("/", "1\n")] {
            assert!(!is_formed(path, value), "{path:?} {value:?}");
        }
    }
}
