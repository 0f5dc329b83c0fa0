//! Counting things that are under way, such as requests in flight.

use tokio::sync::watch;

#[derive(Clone, Debug, Default)]
pub(super) struct Counter {
    count: watch::Sender<usize>,
}

/// Counts for one until it is dropped.
pub(super) struct Counted {
    count: watch::Sender<usize>,
}

impl Counter {
    pub fn enter(&self) -> Counted {
        self.count.send_modify(|count| *count += 1);
        Counted {
            count: self.count.clone(),
        }
    }

    pub fn get(&self) -> usize {
        *self.count.borrow()
    }

    pub async fn reaches(&self, wanted: impl Fn(usize) -> bool) {
        self.count
            .subscribe()
            .wait_for(|count| wanted(*count))
            .await
            .ok();
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.count.send_modify(|count| *count -= 1);
    }
}
