//! Dividing a group into smaller ones.

use std::collections::BTreeMap;

use crate::collective::{AllGather, Call};
use crate::log::log;
use crate::runtime::expect_len;
use crate::{Communicator, CommunicatorBuilder, Error, Id, Queue, Result, View};

/// What each rank tells the others: its colour or -1, its key, and an id for the part that it may be
/// the first of.
type Choice = [i64; 18];

impl Communicator {
    /// Makes a group of each set of ranks that give the same `colour`, with this one's settings. Its
    /// ranks are in the order of their keys, and for equal keys in their present order. A rank without
    /// a colour gets `None`.
    ///
    /// Every rank calls this, each on its own thread, and waits for all others and for its queue. The
    /// new rank is on the same queue until it is [moved](Self::set_queue). The groups are independent:
    /// any can fail, be reset or be dropped alone.
    ///
    /// ```
    /// use rankfold::{Communicator, Device};
    ///
    /// let ranks = Communicator::for_devices(&vec![Device::auto()?; 3])?;
    /// let threads = ranks.into_iter().map(|mut comm| {
    ///     std::thread::spawn(move || comm.split(Some(comm.rank() as u32 % 2), 0).unwrap().unwrap())
    /// });
    /// let parts = Vec::from_iter(Vec::from_iter(threads).into_iter().map(|each| each.join().unwrap()));
    /// assert_eq!((parts[2].rank(), parts[2].world_size(), parts[1].world_size()), (1, 2, 1));
    /// # Ok::<(), rankfold::Error>(())
    /// ```
    pub fn split(&mut self, colour: Option<u32>, key: i32) -> Result<Option<Self>> {
        self.rank.expect_one_machine("to be split")?;
        let mut own: Choice = [0; _];
        (own[0], own[1]) = (colour.map_or(-1, i64::from), key.into());
        bytemuck::cast_slice_mut(&mut own[2..]).copy_from_slice(&Id::new()?.to_bytes());
        let (own, all) =
            (self.queue().upload(&[own])?, self.queue().zeros::<Choice>(self.world_size())?);
        self.submit(&Call::typed(&AllGather, View::from(&own), View::from(&all)))?;
        let all = all.to_vec()?;

        let choices = all.iter().map(|choice| (choice[0].try_into().ok(), choice[1] as i32));
        let Some(members) = colour.and_then(|colour| parts(choices).remove(&colour)) else {
            return Ok(None);
        };
        let rank = members.iter().take_while(|&&member| member != self.rank()).count();
        log!(info, rank = self.rank(), "joining the ranks {members:?} of its group");
        let id = Id::from_bytes(bytemuck::pod_read_unaligned(bytemuck::cast_slice(
            &all[members[0]][2..],
        )));
        self.settings_of_parts().join(self.queue(), rank, members.len(), &id).map(Some)
    }

    /// [`split`](Self::split) for one thread that holds every rank of a group that was made in one
    /// call. `choices` has a colour and a key for each of `ranks`, and the result has its new rank.
    pub fn split_all(
        ranks: &mut [Self],
        choices: &[(Option<u32>, i32)],
    ) -> Result<Vec<Option<Self>>> {
        Self::split_each(&Vec::from_iter(&*ranks), choices)
    }

    pub(crate) fn split_each(
        ranks: &[&Self],
        choices: &[(Option<u32>, i32)],
    ) -> Result<Vec<Option<Self>>> {
        Self::check_whole_group(ranks)?;
        expect_len("choices", choices.len(), ranks.len())?;
        if let Some((place, comm)) =
            ranks.iter().enumerate().find(|(place, comm)| comm.rank() != *place)
        {
            return Err(Error::invalid(
                "ranks",
                format!("with rank {} in place {place}", comm.rank()),
                "in rank order",
            ));
        }
        let mut made = Vec::from_iter(ranks.iter().map(|_| None));
        for members in parts(choices.iter().copied()).into_values() {
            let queues: Vec<Queue> =
                members.iter().map(|&member| ranks[member].queue().clone()).collect();
            for (member, comm) in
                members.into_iter().zip(ranks[0].settings_of_parts().for_queues(&queues)?)
            {
                made[member] = Some(comm);
            }
        }
        Ok(made)
    }

    /// Parts that share a GPU must leave each other room, as its ranks do now.
    fn settings_of_parts(&self) -> CommunicatorBuilder {
        let mut settings = self.settings.clone();
        settings.least_ranks_per_gpu = self.rank.placement.max_ranks_per_gpu;
        settings
    }
}

/// Each colour's ranks in their new order, from every rank's colour and key.
fn parts(choices: impl Iterator<Item = (Option<u32>, i32)>) -> BTreeMap<u32, Vec<usize>> {
    let mut ranks = Vec::from_iter(choices.enumerate());
    ranks.sort_by_key(|&(_, (_, key))| key);
    let mut parts = BTreeMap::<_, Vec<_>>::new();
    for (colour, rank) in ranks.into_iter().filter_map(|(rank, (colour, _))| Some((colour?, rank)))
    {
        parts.entry(colour).or_default().push(rank);
    }
    parts
}
