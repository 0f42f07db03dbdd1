//! Timing one graph on each rank, all released together.

use rankfold_kernels::Global;
use rankfold_kernels::local::timing::{Gate, GateArgs};

use rankfold::internal::HostWord;
use rankfold::internal::timing::Event;
use rankfold::{Function, Graph, Queue, Result, Shape};

pub(super) const REPLAYS: usize = 7;

pub(super) struct Stopwatch {
    lanes: Vec<Lane>,
    gate: HostWord,
}

struct Lane {
    queue: Queue,
    gate: Function<GateArgs>,
    start: Event,
    stop: Event,
}

impl Stopwatch {
    pub fn new(queues: &[Queue]) -> Result<Self> {
        let lane = |queue: &Queue| {
            let gate = rankfold::internal::load::<Gate>(queue.device())?;
            Ok(Lane {
                queue: queue.clone(),
                gate,
                start: Event::new(queue)?,
                stop: Event::new(queue)?,
            })
        };
        let lanes = queues.iter().map(lane).collect::<Result<_>>()?;
        Ok(Self { lanes, gate: HostWord::new(&queues[0])? })
    }

    /// The time per call of each replay of graphs with that many `calls`, after one to warm up.
    pub fn sample(&self, graphs: &[Graph], calls: usize) -> Result<Vec<f64>> {
        self.time(graphs)?;
        (0..REPLAYS).map(|_| Ok(self.time(graphs)? / calls as f64)).collect()
    }

    /// Replays each rank's graph once, and returns the slowest rank's time in microseconds.
    pub fn time(&self, graphs: &[Graph]) -> Result<f64> {
        Ok(self.times(graphs.iter())?.into_iter().fold(0.0, f64::max))
    }

    /// The same, with each one's time.
    pub fn times<'a>(&self, graphs: impl Iterator<Item = &'a Graph>) -> Result<Vec<f64>> {
        let args = GateArgs {
            word: Global::new(self.gate.address()),
            open_at: self.gate.get() + 1,
            patience_ns: 500_000_000,
        };
        for (lane, graph) in self.lanes.iter().zip(graphs) {
            // SAFETY: the gate only reads the word, and pinned words are never unmapped.
            unsafe { lane.queue.launch(&lane.gate, Shape::new(1, 1), &args)? };
            lane.start.record()?;
            graph.replay()?;
            lane.stop.record()?;
        }
        self.gate.set(args.open_at);
        let time = |lane: &Lane| {
            lane.queue.synchronize()?;
            lane.stop.microseconds_since(&lane.start)
        };
        self.lanes.iter().map(time).collect()
    }
}
