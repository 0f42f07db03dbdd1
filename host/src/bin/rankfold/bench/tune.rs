//! `rankfold tune`: times every choice at every size, and writes the table of the fastest.

use anyhow::{Result, ensure};

use super::cases::{HIDDENS, Inputs, MAX_LEN};
use super::collectives::AUTO;
use super::rig::{Call, Case, Rig};
use super::{TIMEOUT, median};
use crate::options::TuneOptions;
use crate::output::Output;
use crate::progress::Progress;
use crate::{choices, describe, say, spread_over_gpus};
use rankfold::internal::rules::{
    ALL_GATHER, ALL_REDUCE, Choice, REGISTERED, Rules, Scope, Thresholds,
};
use rankfold::internal::tuning_of;

const HIDDEN: usize = HIDDENS[0];

/// The sizes are this many doublings of one token.
const SIZES: u32 = (MAX_LEN / HIDDEN).ilog2() + 1;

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
        (Vec::new(), Progress::new(4 * options.ranks.len() as u64 * u64::from(SIZES)));
    for world in options.ranks.iter().copied().map(usize::from) {
        let mut rig = Rig::new(builder.for_devices(&devices[..world])?, &inputs)?;
        let mut rules = rig.rules();
        rules.scope = Scope { ranks: [world; 2], ..rules.scope };
        say(&format!(
            "#\n# {world} ranks, {} memory: bytes, and each choice's time in us",
            rules.scope.link
        ))?;
        groups.push(Tuner { rig: &mut rig, rules, progress: &progress }.tune_all()?);
    }
    output.commit(tuning_of(groups).to_string().as_bytes())
}

struct Tuner<'r, 'i> {
    rig: &'r mut Rig<'i>,
    rules: Rules,
    progress: &'r Progress,
}

impl Tuner<'_, '_> {
    fn tune_all(mut self) -> Result<Rules> {
        let (plain, fused) = (Call::AllReduce(AUTO), Call::Fused(AUTO));
        self.tune("all_reduce", |rules| &mut rules.all_reduce, ALL_REDUCE, |_| plain)?;
        self.tune(
            "all_reduce_rms_norm",
            |rules| &mut rules.all_reduce_rms_norm,
            ALL_REDUCE,
            |_| fused,
        )?;
        if self.rules.scope.link == rankfold::Link::Peer {
            let call = |plan: Option<_>| plan.map_or(plain, |_| Call::ZeroCopy);
            self.tune("registered", |rules| &mut rules.registered, REGISTERED, call)?;
        } else {
            self.progress.advance(SIZES.into());
        }
        self.tune("all_gather", |rules| &mut rules.all_gather, ALL_GATHER, |_| Call::AllGather)?;
        Ok(self.rules)
    }

    /// Replaces one `list` of the rules, after timing each choice alone at doubling sizes.
    fn tune<P: Copy + PartialEq>(
        &mut self,
        name: &str,
        list: fn(&mut Rules) -> &mut Thresholds<P>,
        choices: &[Choice<P>],
        call: impl Fn(P) -> Call,
    ) -> Result<()> {
        say(&format!("# {name}"))?;
        let world = self.rig.first_rank().world_size();
        self.progress.describe(format!("{world} ranks, {name}"));
        // Each choice, with how far it was behind the best at the size before.
        let mut field: Vec<_> = choices.iter().map(|&choice| (choice, f64::INFINITY)).collect();
        let mut thresholds: Vec<(u64, Choice<P>)> = Vec::new();
        for tokens in (0..SIZES).map(|power| 1 << power) {
            self.progress.advance(1);
            let parts = if call(choices[0].1) == Call::AllGather { world } else { 1 };
            let (hidden, mut times) = (HIDDEN / parts * parts, Vec::new());
            for &(choice, _) in &field {
                *list(&mut self.rules) =
                    Thresholds::new(vec![(0, choice)]).map_err(anyhow::Error::msg)?;
                self.rig.set_rules(&self.rules);
                let (samples, wrong) =
                    self.rig.measure(Case { call: call(choice.1), tokens, hidden })?;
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
        Ok(())
    }
}
