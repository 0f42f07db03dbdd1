//! Placing children on machines, joining them, and checking their calls.

use rankfold::{Communicator, CommunicatorBuilder, Id, Result};
use rankfold_tests::backend::Backend;
use rankfold_tests::children::{Child, Children};
use rankfold_tests::data::Type;
use rankfold_tests::exchange::Pattern;
use rankfold_tests::method::Method;
use rankfold_tests::rank_script::{Data, RankScript};
use rankfold_tests::script::{Collective, Step};

use crate::bootstrap::processes::rig::queue;

/// Whole packs for each rank of a machine, and a rest.
pub const LEN: usize = 1003;

/// One child for each letter, which names its machine.
pub fn placed(machines: &'static str) -> Children {
    over_loopback(machines.len()).env("RANKFOLD_HOSTID", |rank| &machines[rank..=rank])
}

/// Processes for NCCL, which takes two ranks on one GPU only if it believes them to be on different
/// hosts.
pub fn over_loopback(world: usize) -> Children {
    Children::new(world)
        .env("NCCL_HOSTID", |rank| format!("rank{rank}"))
        .env("NCCL_SOCKET_IFNAME", |_| "lo")
        .env("NCCL_IB_DISABLE", |_| "1")
        .env("NCCL_RAS_ENABLE", |_| "0")
        .env("NCCL_NET_PLUGIN", |_| "none")
        .env("NCCL_DEBUG", |_| "WARN")
}

/// All children join by an id for several machines, which the last one makes.
pub fn join(builder: &CommunicatorBuilder, backend: Backend, me: &Child) -> Result<Communicator> {
    let make =
        || if backend.is_gpu() { Id::for_machines(builder) } else { Id::for_emulated_machines() };
    let ids = me.all_gather(&if me.rank + 1 == me.world { make()?.to_bytes() } else { [0; 128] });
    let id = Id::from_bytes(ids[me.world - 1][..].try_into().unwrap());
    builder.join(&queue(backend, me), me.rank, me.world, &id)
}

pub fn sum(len: usize) -> Step {
    Step::new(Type::F32, len, Method::SUM)
}

/// Checks this rank's results, and that all ranks have the same bits wherever they should.
pub fn check(script: &RankScript, steps: &[Step], me: &Child) {
    let all = me.all_gather(bytemuck::cast_slice(&script.check()));
    for ((step, own), first) in steps.iter().zip(all[me.rank].chunks(4)).zip(all[0].chunks(4)) {
        let may_differ = match step.collective {
            Collective::Exchange(exchange) => exchange.pattern != Pattern::AllReduce,
            other => matches!(other, Collective::ReduceScatter),
        };
        assert!(may_differ || own == first, "ranks 0 and {} differ in {step:?}", me.rank);
    }
}

/// Makes and checks the calls, whose sums are rounded on that many `machines`.
pub fn run(comm: &mut Communicator, me: &Child, machines: usize, data: Data, steps: &[Step]) {
    let mut script = RankScript::across(machines, comm, steps);
    script.refresh(data, 1);
    me.barrier();
    script.call(comm).unwrap();
    check(&script, steps, me);
}
