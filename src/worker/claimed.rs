//! Where in the queue a worker's claims are, so that whoever takes over from it need not read all of the queue.
//!
//! A claim changes no indexed column, which is what makes it cheap. So each one also stores this summary in the lease.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

/// `sendonce.reap` knows this size too.
const BLOCK: i64 = 1024;

/// How many attempts are under way in each block of ids.
#[derive(Clone, Default)]
pub struct Blocks(Arc<Mutex<FxHashMap<i64, usize>>>);

/// Keeps a block in the summary. It must live from before the claim until the attempt is recorded.
pub struct Covered<'a>(&'a Blocks, i64);

impl Blocks {
    pub fn cover(&self, id: i64) -> Covered<'_> {
        let first = id - id % BLOCK;
        *self.0.lock().unwrap().entry(first).or_default() += 1;
        Covered(self, first)
    }

    /// The first id of each block.
    pub fn list(&self) -> Vec<i64> {
        self.0.lock().unwrap().keys().copied().collect()
    }
}

impl Drop for Covered<'_> {
    fn drop(&mut self) {
        if let Entry::Occupied(mut attempts) = self.0.0.lock().unwrap().entry(self.1) {
            *attempts.get_mut() -= 1;
            if *attempts.get() == 0 {
                attempts.remove();
            }
        }
    }
}
