//! The stream under hyper, which tells what hyper does not: whether all of a request has left.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::kinds::net::Stream;

const DONE: u8 = 0;
const UNDER_WAY: u8 = 1;
const FAILED: u8 = 2;

/// How the writes to a [`Watched`] stream stand. hyper flushes only when it has nothing left to write.
#[derive(Clone, Default)]
pub struct Writes(Arc<AtomicU8>);

impl Writes {
    pub fn are_done(&self) -> bool {
        self.0.load(Relaxed) == DONE
    }

    pub fn have_failed(&self) -> bool {
        self.0.load(Relaxed) == FAILED
    }
}

pub struct Watched {
    stream: Box<dyn Stream>,
    writes: Writes,
}

impl Watched {
    pub fn new(stream: Box<dyn Stream>) -> (Self, Writes) {
        let writes = Writes::default();
        (Self { stream, writes: writes.clone() }, writes)
    }

    /// A write that fails stays pending, because hyper would give up without reading why the server hung up.
    /// The read that follows brings the server's reply or the same failure.
    fn watch<T>(
        &mut self,
        on_success: u8,
        write: impl FnOnce(Pin<&mut dyn Stream>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if self.writes.have_failed() {
            return Poll::Pending;
        }
        let (state, result) = match write(Pin::new(&mut *self.stream)) {
            Poll::Ready(Ok(written)) => (on_success, Poll::Ready(Ok(written))),
            Poll::Ready(Err(_)) => (FAILED, Poll::Pending),
            Poll::Pending => (UNDER_WAY, Poll::Pending),
        };
        self.writes.0.store(state, Relaxed);
        result
    }
}

impl AsyncRead for Watched {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, into)
    }
}

impl AsyncWrite for Watched {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.watch(UNDER_WAY, |stream| stream.poll_write_vectored(context, slices))
    }

    /// Otherwise hyper would copy each body, however large, into a buffer that it keeps.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.writes.are_done() {
            return Poll::Ready(Ok(()));
        }
        self.watch(DONE, |stream| stream.poll_flush(context))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
