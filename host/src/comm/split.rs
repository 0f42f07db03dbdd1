//! Dividing a group into smaller ones.

use std::collections::BTreeMap;

use bytemuck::Pod;

use crate::bootstrap::machine;
use crate::collective::{AllGather, Call};
use crate::log::log;
use crate::runtime::expect_len;
use crate::{Communicator, CommunicatorBuilder, Error, Id, Queue, Result, View};

/// What each rank tells the others: its colour or -1, its key, and its machine.
type Choice = [i64; 4];

impl Communicator {
    /// Makes a group of each set of ranks that give the same `colour`, with this one's settings. Its
    /// ranks are in the order of their keys, and for equal keys in their present order. A rank without
    /// a colour gets `None`.
    ///
    /// Every rank calls this, each on its own thread, and waits for all others and for its queue. The
    /// new rank is on the same queue until it is [moved](Self::set_queue). The groups are independent:
    /// any can fail, be reset or be dropped alone. One with ranks on several machines joins as by
    /// [`Id::for_machines`].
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
        self.split_with(colour, key, &self.settings, self.queue())
    }

    /// [`split`](Self::split) into a rank with other `settings`, on another `queue` of this one's GPU.
    pub(crate) fn split_with(
        &self,
        colour: Option<u32>,
        key: i32,
        settings: &CommunicatorBuilder,
        queue: &Queue,
    ) -> Result<Option<Self>> {
        let [low, high]: [i64; 2] = bytemuck::cast(machine()?);
        let all =
            self.gather_on_host::<Choice>([colour.map_or(-1, i64::from), key.into(), low, high])?;
        let choices = all.iter().map(|choice| (choice[0].try_into().ok(), choice[1] as i32));
        let members = colour.and_then(|colour| parts(choices).remove(&colour)).unwrap_or_default();

        // The first rank of each part makes its id, or else gives zeros.
        let is_spread = self.rank.inter_node().is_some()
            && members.iter().any(|&member| all[member][2..] != [low, high]);
        let own_id = (members.first() == Some(&self.rank())).then(|| match is_spread {
            false => Id::new(),
            true if self.queue().device().is_emulated() => Id::for_emulated_machines(),
            true => Id::for_machines(settings),
        });
        let ids =
            self.gather_on_host(own_id.iter().flatten().next().map_or([0; 128], Id::to_bytes))?;
        own_id.transpose()?;
        let Some(&first) = members.first() else { return Ok(None) };
        if ids[first] == [0; 128] {
            return Err(Error::PeerFailed { peer: first, cause: "it could not make an id".into() });
        }
        let rank = members.iter().take_while(|&&member| member != self.rank()).count();
        log!(info, rank = self.rank(), "joining the ranks {members:?} of its group");
        self.for_parts(settings)
            .join(queue, rank, members.len(), &Id::from_bytes(ids[first]))
            .map(Some)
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
                members.into_iter().zip(ranks[0].for_parts(&ranks[0].settings).for_queues(&queues)?)
            {
                made[member] = Some(comm);
            }
        }
        Ok(made)
    }

    fn gather_on_host<T: Pod>(&self, own: T) -> Result<Vec<T>> {
        let (own, all) =
            (self.queue().upload(&[own])?, self.queue().zeros::<T>(self.world_size())?);
        self.submit(&Call::typed(&AllGather, View::from(&own), View::from(&all)))?;
        all.to_vec()
    }

    /// Parts that share a GPU must leave each other room, as its ranks do now.
    fn for_parts(&self, settings: &CommunicatorBuilder) -> CommunicatorBuilder {
        let mut settings = settings.clone();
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
