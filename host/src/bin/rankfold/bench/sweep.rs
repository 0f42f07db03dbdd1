//! TEMPORARY.
use super::cases::Inputs;
use super::rig::{Call, Case, Rig, Timing};
use anyhow::Result;
use rankfold::internal::rules::{ALL_GATHER, ALL_REDUCE, REGISTERED, Thresholds};
use rankfold::{CommunicatorBuilder, Queue};
use std::sync::atomic::Ordering::Relaxed;

/// Lines: group(p|h|s + world) op way timing tokens hidden k=v...
pub fn run(path: &str, builder: &CommunicatorBuilder, queues: &[Queue]) -> Result<()> {
    let inputs = Inputs::random(8);
    let mut current: Option<(String, Rig)> = None;
    for line in std::fs::read_to_string(path)?.lines() {
        let w: Vec<&str> = line.split_whitespace().collect();
        rankfold::knobs::KNOBS.iter().for_each(|k| k.store(0, Relaxed));
        if current.as_ref().is_none_or(|c| c.0 != w[0]) {
            drop(current.take());
            let world: usize = w[0][1..].parse()?;
            let ranks = match &w[0][..1] {
                "s" => builder.for_queues(&queues[..world])?,
                "h" => builder.clone().link(rankfold::Link::Host).for_queues(&queues[..world])?,
                _ => builder.for_devices(&queues[0].device().partitions(world)?)?,
            };
            current = Some((w[0].into(), Rig::new(ranks, &inputs, None)?));
        }
        let rig = &mut current.as_mut().unwrap().1;
        let old = rig.rules();
        let mut rules = old.clone();
        let one = |all: &[(&'static str, rankfold::internal::Plan)]| {
            all.iter().find(|c| c.0 == w[2]).map(|&c| Thresholds::new(vec![(0, c)]).unwrap())
        };
        if let Some(t) = one(ALL_REDUCE) {
            rules.all_reduce = t.clone();
            rules.all_reduce_rms_norm = t;
        }
        if let Some(t) = one(ALL_GATHER) {
            rules.all_gather = t.clone();
            rules.broadcast = Some(t);
        }
        if let Some(&c) = REGISTERED.iter().find(|c| c.0 == w[2]).filter(|_| w[1] == "zc") {
            rules.registered = Thresholds::new(vec![(0, c)]).unwrap();
        }
        rig.set_rules(&rules);
        let auto = super::collectives::AUTO;
        let call = match w[1] {
            "ar" => Call::AllReduce(auto),
            "no" => Call::Fused(auto),
            "ag" => Call::AllGather,
            "rs" => Call::ReduceScatter,
            "bc" => Call::Broadcast,
            "ring" => Call::Ring,
            "tree" => Call::Tree,
            _ => Call::ZeroCopy,
        };
        for kv in &w[6..] {
            let (k, v) = kv.split_once('=').unwrap();
            rankfold::knobs::KNOBS[k.parse::<usize>()?].store(v.parse()?, Relaxed);
        }
        let timing = if w[3] == "p" { Timing::BehindProducer } else { Timing::BackToBack };
        match rig.quick(Case { call, tokens: w[4].parse()?, hidden: w[5].parse()?, timing }) {
            Ok(t) => {
                println!("{line} {t:.2}");
                rig.set_rules(&old);
            }
            Err(e) => {
                println!("{line} inf");
                eprintln!("{line}: {e}");
                if e.kind() == rankfold::ErrorKind::Argument {
                    rig.set_rules(&old)
                } else {
                    current = None;
                }
            }
        }
    }
    Ok(())
}
