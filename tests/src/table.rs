//! Tuning tables that force a way, whatever the built-in one says.

use rankfold::Tuning;

/// The ways of an all-reduce through the workspace.
pub const WAYS: [&str; 4] = ["one-shot", "two-shot", "raw", "pull"];
/// The ways for registered buffers, other than `workspace`.
pub const ZERO_COPY_WAYS: [&str; 4] =
    ["one-shot", "two-shot", "one-shot-staged", "two-shot-staged"];
/// The ways of an all-gather.
pub const GATHER_WAYS: [&str; 3] = ["mailbox", "channels", "pull"];

/// Each way, with the size in bytes from which it is taken.
pub type Thresholds = Vec<(usize, &'static str)>;

/// One set of rules for every group.
#[derive(Clone, Debug)]
pub struct Table {
    /// For the plain all-reduce.
    pub all_reduce: Thresholds,
    /// For the one with a norm.
    pub norm: Thresholds,
    /// For registered buffers.
    pub registered: Thresholds,
    /// For the all-gather.
    pub all_gather: Thresholds,
}

impl Default for Table {
    /// Everything goes through the Lamport buffers, in one shot.
    fn default() -> Self {
        Self {
            all_reduce: vec![(0, "one-shot")],
            norm: vec![(0, "one-shot")],
            registered: vec![(0, "workspace")],
            all_gather: vec![(0, "mailbox")],
        }
    }
}

impl Table {
    /// With this way for an all-reduce of any size, with or without a norm.
    pub fn reducing(way: &'static str) -> Self {
        Self { all_reduce: vec![(0, way)], norm: vec![(0, way)], ..Self::default() }
    }

    /// With this way for registered buffers of any size.
    pub fn registered(way: &'static str) -> Self {
        Self { registered: vec![(0, way)], ..Self::default() }
    }

    /// With this way for an all-gather of any size.
    pub fn gathering(way: &'static str) -> Self {
        Self { all_gather: vec![(0, way)], ..Self::default() }
    }

    /// The text of its file.
    pub fn text(&self) -> String {
        let lists = [
            ("all_reduce", &self.all_reduce),
            ("all_reduce_rms_norm", &self.norm),
            ("registered", &self.registered),
            ("all_gather", &self.all_gather),
        ];
        let lists = lists.map(|(name, ladder)| {
            let rungs: Vec<_> =
                ladder.iter().map(|(from, way)| format!("[{from},{way:?}]")).collect();
            format!("{name:?}:[{}]", rungs.join(","))
        });
        let scopes = [("peer", false), ("peer", true), ("host", false), ("host", true)];
        let groups = scopes.map(|(link, share)| {
            let scope = format!(r#""link":{link:?},"ranks_share_a_gpu":{share},"ranks":[1,64]"#);
            format!(r#"{{"for":{{{scope}}},{}}}"#, lists.join(","))
        });
        format!(r#"{{"rankfold_tuning":2,"groups":[{}]}}"#, groups.join(","))
    }

    /// As a builder takes it.
    pub fn tuning(&self) -> Tuning {
        self.text().parse().unwrap()
    }
}
