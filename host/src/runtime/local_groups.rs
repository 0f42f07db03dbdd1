//! When kernels can be loaded after set-up, although a load can wait for every kernel on the GPU.
//!
//! A pending call ends by itself once the other ranks have made it too. Those of other processes will,
//! but a rank of this one may be waiting for the very thread that loads.

use std::sync::{Arc, Mutex, Weak};

use super::Activity;
use crate::{Device, lock};

/// For each set-up that has a rank on one GPU, all the ranks that it made.
#[derive(Default)]
pub(crate) struct LocalGroups(Mutex<Vec<Vec<Weak<Activity>>>>);

impl LocalGroups {
    /// Tells each one's GPU of the `ranks` of one set-up.
    pub fn add(ranks: &[&Arc<Activity>]) {
        for rank in ranks {
            let mut groups = lock(&rank.device().local_groups().0);
            groups.retain(|group| group.iter().any(|rank| rank.strong_count() > 0));
            if !groups.iter().any(|group| group[0].as_ptr() == Arc::as_ptr(ranks[0])) {
                groups.push(ranks.iter().copied().map(Arc::downgrade).collect());
            }
        }
    }

    fn live(&self) -> Vec<Vec<Arc<Activity>>> {
        let groups = lock(&self.0).clone();
        groups.iter().map(|group| group.iter().filter_map(Weak::upgrade).collect()).collect()
    }
}

impl Device {
    /// This GPU, and those that the groups of this process link it to, in any number of steps.
    pub(crate) fn with_linked(&self) -> Vec<Self> {
        let (mut devices, mut visited) = (vec![self.clone()], 0);
        while let Some(device) = devices.get(visited) {
            for rank in device.local_groups().live().concat() {
                if !devices.contains(rank.device()) {
                    devices.push(rank.device().clone());
                }
            }
            visited += 1;
        }
        devices
    }

    /// Whether a group here has a pending call that a rank of this process has yet to make.
    pub(crate) fn awaits_local_rank(&self) -> bool {
        self.local_groups().live().iter().any(|group| {
            let counts = Vec::from_iter(group.iter().map(|rank| rank.lock().calls_and_replays()));
            counts.iter().any(|&count| count != counts[0])
                && !group.iter().all(|rank| rank.is_idle())
        })
    }
}
