//! The end of a pool.

use super::core::Core;
use super::survey::Survey;
use super::waiting::Waiter;
use crate::error::warn;
use crate::order::Reach;
use crate::space::Saved;

/// Returns all memory once its work has finished. Blocks that were never freed stay allocated, and
/// those that a graph may still use return with that graph.
impl Drop for Core {
    fn drop(&mut self) {
        self.stock.lock().close_idle_windows();
        let returned = Waiter(self).wait_for_frees();
        let returned = returned.and_then(|()| self.stock.lock().release_finished(0));
        let returned = returned.and_then(|()| self.stock.lock().release_overflow());
        returned.unwrap_or_else(|error| self.driver.report(error));
        #[cfg(all(feature = "ipc", unix))]
        self.offers.tend(&*self.driver).unwrap_or_else(|error| self.driver.report(error));

        let mut stock = self.stock.lock();
        stock.saved = Saved::new(self.driver.clone());
        let graphs = stock.backlog.iter().filter_map(|parked| parked.item.graph());
        let endings = Vec::from_iter(graphs.map(|graph| graph.ending.clone()));
        drop(stock);
        for ending in endings {
            let stock = self.stock.clone();
            ending.then(Box::new(move || {
                let mut stock = stock.lock();
                let polled = stock.poll_whole_backlog(Reach::ALL);
                let returned = polled.and_then(|()| stock.release_finished(0));
                let returned = returned.and_then(|()| stock.release_overflow());
                returned.unwrap_or_else(|error| stock.driver.report(error));
            }));
        }
        self.detached.leak();
        let leaks = Survey(self).holders();
        if !leaks.is_empty() {
            warn(format_args!("the pool was dropped with blocks that were never freed; {leaks}"));
        }
    }
}
