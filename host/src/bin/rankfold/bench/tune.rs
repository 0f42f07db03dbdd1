//! `rankfold tune`: times every choice at every size, behind a producer, and writes the table of the fastest.

use anyhow::{Result, ensure};

use super::cases::{HIDDENS, Inputs, MAX_LEN};
use super::collectives::AUTO;
use super::rig::{Call, Case, Rig, Timing};
use super::{TIMEOUT, median};
use crate::options::TuneOptions;
use crate::output::Output;
use crate::progress::Progress;
use crate::{choices, describe, say, spread_over_gpus};
use rankfold::internal::rules::{
    ALL_GATHER, ALL_REDUCE, Choice, REGISTERED, Rules, Scope, Thresholds,
};
use rankfold::internal::{Plan, is_over_pcie, tuning_of};
use rankfold::{CommunicatorBuilder, Link};

const HIDDEN: usize = HIDDENS[0];

/// The sizes are this many doublings of one token.
const SIZES: u32 = (MAX_LEN / HIDDEN).ilog2() + 1;

const LISTS: u64 = 5;

/// A choice takes over only if it is this much faster, so that noise adds no thresholds.
const MARGIN: f64 = 1.02;

/// A choice that is this much slower than the best, and is falling further behind, is dropped.
const HOPELESS: f64 = 2.0;

pub(crate) fn run(options: &TuneOptions) -> Result<()> {
    let most = options.ranks.iter().copied().max().unwrap_or(1);
    let devices = spread_over_gpus(most.into())?;
    let output = Output::prepare(&options.out)?;
    say(&format!("# {}", describe(&devices)))?;
    let (builder, inputs) =
        (choices::builder(options.link).timeout(TIMEOUT), Inputs::random(most.into()));
    let (mut groups, progress) =
        (Vec::new(), Progress::new(LISTS * options.ranks.len() as u64 * u64::from(SIZES)));
    for world in options.ranks.iter().copied().map(usize::from) {
        let mut tune = |builder: &CommunicatorBuilder| {
            let mut rig = Rig::new(builder.for_devices(&devices[..world])?, &inputs, None)?;
            let (mut rules, is_pcie) = (rig.rules(), is_over_pcie(rig.first_rank()));
            rules.scope = Scope { ranks: [world; 2], pcie: Some(is_pcie), ..rules.scope };
            let link = rules.scope.link;
            say(&format!(
                "#\n# {world} ranks, {link} memory: bytes, and each choice's time in us"
            ))?;
            let (rules, times) = Tuner { rig: &mut rig, rules, progress: &progress }.tune_all()?;
            groups.push(rules);
            anyhow::Ok((is_pcie, times))
        };
        // Across a host bridge, peer memory can be the slower link.
        if let (true, peer) = tune(&builder)?
            && options.link.is_none()
        {
            let (_, host) = tune(&builder.clone().link(Link::Host))?;
            say(&compare_links(&peer, &host))?;
        }
    }
    output.commit(tuning_of(groups).to_string().as_bytes())
}

/// From each link's best times for the plain all-reduce.
fn compare_links(peer: &Times, host: &Times) -> String {
    let wins = peer.iter().zip(host).filter(|((_, peer), (_, host))| MARGIN * host < *peer);
    match wins.map(|((bytes, _), _)| bytes.to_string()).collect::<Vec<_>>() {
        sizes if sizes.is_empty() => "# Host memory is faster at no size.".into(),
        sizes => format!(
            "# Host memory is faster at {} bytes. For those, ask for `Link::Host`.",
            sizes.join(", ")
        ),
    }
}

/// Each size in bytes, with the best time in microseconds.
type Times = Vec<(u64, f64)>;

struct Tuner<'r, 'i> {
    rig: &'r mut Rig<'i>,
    rules: Rules,
    progress: &'r Progress,
}

impl Tuner<'_, '_> {
    /// Also gives the times of the plain all-reduce.
    fn tune_all(mut self) -> Result<(Rules, Times)> {
        let (plain, fused) = (Call::AllReduce(AUTO), Call::Fused(AUTO));
        let times =
            self.tune("all_reduce", |rules| &mut rules.all_reduce, ALL_REDUCE, |_| plain)?;
        self.tune(
            "all_reduce_rms_norm",
            |rules| &mut rules.all_reduce_rms_norm,
            ALL_REDUCE,
            |_| fused,
        )?;
        if self.rules.scope.link == Link::Peer {
            let call = |plan: Option<_>| plan.map_or(plain, |_| Call::ZeroCopy);
            self.tune("registered", |rules| &mut rules.registered, REGISTERED, call)?;
        } else {
            self.progress.advance(SIZES.into());
        }
        self.tune("all_gather", |rules| &mut rules.all_gather, ALL_GATHER, |_| Call::AllGather)?;
        fn broadcast(rules: &mut Rules) -> &mut Thresholds<Plan> {
            rules.broadcast.get_or_insert_with(|| rules.all_gather.clone())
        }
        self.tune("broadcast", broadcast, ALL_GATHER, |_| Call::Broadcast)?;
        Ok((self.rules, times))
    }

    /// Replaces one `list` of the rules, after timing each choice alone at doubling sizes.
    fn tune<P: Copy + PartialEq>(
        &mut self,
        name: &str,
        list: fn(&mut Rules) -> &mut Thresholds<P>,
        choices: &[Choice<P>],
        call: impl Fn(P) -> Call,
    ) -> Result<Times> {
        say(&format!("# {name}"))?;
        let world = self.rig.first_rank().world_size();
        self.progress.describe(format!("{world} ranks, {name}"));
        // Each choice, with how far it was behind the best at the size before.
        let mut field: Vec<_> = choices.iter().map(|&choice| (choice, f64::INFINITY)).collect();
        let mut thresholds: Vec<(u64, Choice<P>)> = Vec::new();
        let mut fastest = Times::new();
        for tokens in (0..SIZES).map(|power| 1 << power) {
            self.progress.advance(1);
            let parts = if call(choices[0].1) == Call::AllGather { world } else { 1 };
            let (hidden, mut times) = (HIDDEN / (8 * parts) * 8 * parts, Vec::new());
            for &(choice, _) in &field {
                *list(&mut self.rules) =
                    Thresholds::new(vec![(0, choice)]).map_err(anyhow::Error::msg)?;
                self.rig.set_rules(&self.rules);
                let (samples, wrong) = self.rig.measure(Case {
                    call: call(choice.1),
                    tokens,
                    hidden,
                    timing: Timing::BehindProducer,
                })?;
                ensure!(wrong == 0, "{name} by {} gave {wrong} wrong values", choice.0);
                times.push((choice, median(samples)));
            }
            let bytes = (2 * tokens * hidden / parts) as u64;
            let cells: String =
                times.iter().map(|((name, _), time)| format!("  {name} {time:.2}")).collect();
            say(&format!("{bytes:>10}{cells}"))?;

            let (best, least) = times
                .iter()
                .copied()
                .min_by(|a, b| a.1.total_cmp(&b.1))
                .expect("the best choice stays");
            fastest.push((bytes, least));
            let holds = |&(_, held): &(u64, Choice<P>)| {
                times.iter().any(|&(choice, time)| choice == held && time <= MARGIN * least)
            };
            if !thresholds.last().is_some_and(holds) {
                thresholds.push((if thresholds.is_empty() { 0 } else { bytes / 4 * 3 }, best));
            }
            let behind = field
                .iter()
                .zip(&times)
                .map(|(&(choice, before), (_, time))| (choice, before, time / least));
            let hopeful = behind
                .filter(|&(_, before, now)| now < HOPELESS.max(1.1 * before) || bytes < 1 << 20);
            field = hopeful.map(|(choice, _, now)| (choice, now)).collect();
        }
        *list(&mut self.rules) = Thresholds::new(thresholds).map_err(anyhow::Error::msg)?;
        Ok(fastest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sizes_where_the_host_link_wins_are_named() {
        let peer = vec![(8, 5.0), (16, 9.0), (32, 40.0)];
        let said = compare_links(&peer, &vec![(8, 7.0), (16, 8.9), (32, 20.0)]);
        assert!(said.contains("faster at 32 bytes"), "{said}");
        assert!(compare_links(&peer, &peer).contains("at no size"));
    }
}
