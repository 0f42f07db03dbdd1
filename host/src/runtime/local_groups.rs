//! When kernels can be loaded after set-up, although a load can wait for every kernel on the GPU.
//!
//! A pending call ends by itself once the other ranks have made it too. Those of other processes will,
//! but a rank of this one may be waiting for the very thread that loads.

use std::sync::{Arc, Mutex, Weak};

use super::Activity;
use crate::{Device, lock};

static LOCAL_RANKS: Mutex<Vec<LocalRank>> = Mutex::new(Vec::new());

/// A rank of this process. It keeps nothing alive.
#[derive(Clone)]
struct LocalRank {
    group: u64,
    device: usize,
    activity: Weak<Activity>,
}

impl Activity {
    /// Lists the rank with the others of the process that give the same `group`.
    pub fn add_to_local_group(self: &Arc<Self>, group: u64) {
        let mut ranks = lock(&LOCAL_RANKS);
        ranks.retain(|rank| rank.activity.strong_count() > 0);
        ranks.push(LocalRank {
            group,
            device: self.device().address(),
            activity: Arc::downgrade(self),
        });
    }
}

impl Device {
    /// This GPU, and those that the groups of this process link it to, in any number of steps.
    pub(crate) fn with_linked(&self) -> Vec<Self> {
        let (mut devices, mut visited) = (vec![self.clone()], 0);
        while let Some(device) = devices.get(visited) {
            for rank in device.local_groups().concat() {
                if !devices.contains(rank.device()) {
                    devices.push(rank.device().clone());
                }
            }
            visited += 1;
        }
        devices
    }

    /// Whether a group here has a pending collective that a rank of this process has yet to make.
    pub(crate) fn awaits_local_rank(&self) -> bool {
        self.local_groups().iter().any(|group| {
            let progress = Vec::from_iter(group.iter().map(|rank| rank.lock().progress));
            progress.iter().any(|&each| each != progress[0])
                && !group.iter().all(|rank| rank.is_idle())
        })
    }

    /// For each rank on this GPU, the ranks that its group has in this process.
    fn local_groups(&self) -> Vec<Vec<Arc<Activity>>> {
        let mut ranks = lock(&LOCAL_RANKS).clone();
        ranks.retain(|rank| rank.activity.strong_count() > 0);
        let group_of = |own: &LocalRank| {
            let members = ranks.iter().filter(|rank| rank.group == own.group);
            members.filter_map(|rank| rank.activity.upgrade()).collect()
        };
        ranks.iter().filter(|rank| rank.device == self.address()).map(group_of).collect()
    }
}
