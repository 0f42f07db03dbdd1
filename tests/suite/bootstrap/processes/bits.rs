//! However the ranks join, they get the bits of a group in one process.

use std::convert::Infallible;
use std::{process, thread};

use rankfold::train::{BucketPlan, GradientSync};
use rankfold::{Algorithm, Codec, Communicator, Emulator, Job, Link, Op, Queue};
use rankfold_tests::backend::Backend;
use rankfold_tests::children::Children;
use rankfold_tests::data::{Type, normal};
use rankfold_tests::method::Method;
use rankfold_tests::norm_call::{Form, Norm};
use rankfold_tests::on_both;
use rankfold_tests::rank_script::{Data, RankScript};
use rankfold_tests::reference::{self, assert_same};
use rankfold_tests::script::{Collective, Registered, Step};

use super::rig::{assert_healthy, join, patient, queue, shared_id};

fn steps(backend: Backend, world: usize) -> Vec<Step> {
    let len = backend.sized(301, 20_001);
    let algorithms = [Algorithm::Auto, Algorithm::OneShot, Algorithm::TwoShot, Algorithm::Pull];
    let methods =
        algorithms.into_iter().chain([Algorithm::Ring, Algorithm::Tree]).map(Method::from);
    let methods = methods.chain([Codec::Raw.into(), Codec::Q4.into(), Op::Max.into()]);
    let reduce = |(turn, method)| Step::new(Type::ALL[turn % 3], len, method);
    let others = [
        Step { registered: Registered::Both, ..Step::new(Type::F32, 256, Algorithm::Pull) },
        Norm::new(128, Form::Fused).of(Step::new(Type::Bf16, 3, Method::SUM)),
        Norm::new(72, Form::Split).of(Step::new(Type::F32, 2, Method::SUM)),
        Step::of(Collective::AllGather { element_bytes: 4 }, len),
        Step::of(Collective::ReduceScatter, len),
        Step::of(Collective::Broadcast { element_bytes: 4, root: world - 1 }, len),
        Step::of(Collective::Barrier, 0),
    ];
    let all = methods.enumerate().map(reduce).chain(others);
    all.enumerate().map(|(turn, step)| step.varied(turn + world)).collect()
}

/// Makes the calls plainly and then from a graph, and gives the checksums of each of these ranks.
fn checksums(backend: Backend, ranks: &mut [Communicator]) -> Vec<Vec<u32>> {
    let steps = steps(backend, ranks[0].world_size());
    let mut scripts: Vec<_> = ranks.iter().map(|comm| RankScript::new(comm, &steps)).collect();
    let mut graphs = Vec::new();
    for (comm, script) in ranks.iter_mut().zip(&mut scripts) {
        graphs.push(comm.queue().clone().capture(|| script.enqueue(comm)).unwrap());
    }
    for (comm, script) in ranks.iter_mut().zip(&mut scripts) {
        script.enqueue(comm).unwrap();
    }
    let mut all: Vec<_> = scripts.iter().map(RankScript::check).collect();
    scripts.iter_mut().for_each(|script| script.refresh(Data::Random, 1));
    graphs.iter().for_each(|graph| graph.replay().unwrap());
    all.iter_mut().zip(&scripts).for_each(|(sums, script)| sums.extend(script.check()));
    all
}

/// The innermost launcher wins, so those that may have started the test are blanked out.
fn launched(world: usize, [rank, size, local_rank]: [&str; 3]) -> Children {
    let outer = ["RANK", "TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID"];
    let blank = |children: Children, name| children.env(name, |_| "");
    (outer.into_iter().fold(Children::new(world), blank))
        .env(rank, |rank| rank.to_string())
        .env(size, |_| world.to_string())
        .env(local_rank, |rank| rank.to_string())
}

/// `job` tells this process's jobs apart.
pub fn torchrun(world: usize, job: &str) -> Children {
    launched(world, ["RANK", "WORLD_SIZE", "LOCAL_RANK"])
        .env("MASTER_PORT", |_| "29500")
        .env("TORCHELASTIC_RUN_ID", |_| format!("{job} {}", process::id()))
}

#[derive(Clone, Copy, Debug)]
enum Way {
    Id,
    Job,
    Through,
}

on_both! {
    /// The first two, the first three and all of four processes form groups in turn.
    fn processes_give_the_bits_of_one_process(backend) {
        torchrun(4, &format!("{backend:?}")).run(|me| {
            let queue = queue(backend, me);
            for (world, ways) in [(2, [Way::Id, Way::Through]), (3, [Way::Through, Way::Id]), (4, [Way::Job, Way::Id])] {
                let expected = (me.rank == 0).then(|| checksums(backend, &mut backend.group(world)));
                for (way, link) in ways.into_iter().zip([Link::Peer, Link::Host]) {
                    println!("{world} ranks, {way:?}, {link}");
                    let (builder, id) = (patient().link(link), shared_id(me));
                    let all_gather = |bytes: &[u8]| Ok::<_, Infallible>(me.all_gather(bytes).concat());
                    let comm = match way {
                        Way::Through if me.rank >= world => {
                            me.barrier();
                            None
                        }
                        _ if me.rank >= world => None,
                        Way::Id => Some(builder.join(&queue, me.rank, world, &id)),
                        Way::Job => Some(builder.join_job(&queue, &Job::from_env().unwrap())),
                        Way::Through => Some(builder.join_through(&queue, me.rank, world, all_gather)),
                    };
                    let own = comm.map_or(Vec::new(), |comm| {
                        let comm = comm.unwrap();
                        assert_eq!((comm.rank(), comm.world_size(), comm.link()), (me.rank, world, link));
                        checksums(backend, &mut [comm]).remove(0)
                    });
                    let all = me.all_gather(bytemuck::cast_slice(&own));
                    for (rank, expected) in expected.iter().flatten().enumerate() {
                        let sums: Vec<u32> = all[rank].chunks(4).map(bytemuck::pod_read_unaligned).collect();
                        assert_eq!(&sums, expected, "the checksums of rank {rank}");
                    }
                }
            }
        });
    }

    fn threads_give_the_bits_of_one_call_for_all_ranks(backend) {
        for (world, link) in [(2, Link::Host), (3, Link::Peer)] {
            let expected = checksums(backend, &mut backend.group(world));
            let (id, devices) = (rankfold::Id::new().unwrap(), backend.devices(world));
            let join = |rank: usize| {
                patient().link(link).join(&Queue::new(&devices[rank])?, rank, world, &id)
            };
            let mut ranks: Vec<_> = thread::scope(|scope| {
                let threads: Vec<_> = (0..world).map(|rank| scope.spawn(move || join(rank))).collect();
                threads.into_iter().map(|thread| thread.join().unwrap().unwrap()).collect()
            });
            assert_eq!(checksums(backend, &mut ranks), expected, "{world} ranks, {link}");
        }
    }

    fn gradients_are_averaged_across_processes(backend) {
        Children::new(2).run(|me| {
            let queue = queue(backend, me);
            let mut comm = join(&patient(), &queue, me).unwrap();
            let lens = [700, 1, 33];
            let mut tensors = lens.map(|len| queue.zeros::<f32>(len).unwrap());
            let plan = BucketPlan::new(&queue, &mut tensors).unwrap();
            let mut sync = GradientSync::builder().bucket_bytes(256).build(&comm, &plan).unwrap();
            let mut rng = fastrand::Rng::with_seed(0);
            for step in 0..2 {
                let given = lens.map(|len| [(); 2].map(|()| normal::<f32>(&mut rng, len, 1.0)));
                tensors.iter_mut().zip(&given).for_each(|(tensor, all)| tensor.write(&all[me.rank]).unwrap());
                sync.finish(&mut comm).unwrap();
                for (tensor, all) in tensors.iter().zip(&given) {
                    let expected = reference::all_reduce(Op::Average.into(), all);
                    assert_same(&tensor.to_vec().unwrap(), &expected, &format!("step {step}"));
                }
            }
        });
    }
}

#[test]
fn each_launcher_s_variables_form_a_group() {
    let job = |_| process::id().to_string();
    let mpirun = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"];
    let srun = ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"];
    for children in [
        torchrun(2, "each launcher"),
        launched(3, mpirun).env("PMIX_NAMESPACE", job),
        launched(2, ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"]),
        launched(2, srun).env("SLURM_JOB_ID", job).env("SLURM_STEP_ID", |_| "0"),
    ] {
        children.run(|me| {
            let (job, queue) = (Job::from_env().unwrap(), queue(Backend::EMULATOR, me));
            let place = (job.rank(), job.local_rank(), job.world_size());
            assert_eq!(place, (me.rank, me.rank, me.world));
            assert_healthy(&mut patient().join_job(&queue, &job).unwrap(), me);
        });
    }
}

#[test]
fn all_fall_back_to_host_memory_if_any_lacks_peer_access() {
    Children::new(3).run(|me| {
        for (has_access, link) in
            [(true, Link::Peer), (me.rank != 1, Link::Host), (false, Link::Host)]
        {
            let emulator = Emulator::builder().peer_access(has_access).build();
            let queue = Queue::new(&emulator.devices()[0]).unwrap();
            let mut comm = join(&patient(), &queue, me).unwrap();
            assert_eq!(comm.link(), link);
            assert_healthy(&mut comm, me);
        }
    });
}
