//! The all-reduce within a user's kernel: its bits among other calls, its failures and its limits.

use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;
use rankfold::{
    Algorithm, Communicator, Emulator, Error, Function, KernelElement, Link, Op, Ptx, Queue,
    Result, Shape, bf16, f16,
};
use rankfold_kernels::all_reduce::AllReduce;
use rankfold_kernels::{Entry, Summable};
use rankfold_test_kernels::building_blocks::{Args, Sum};
use rankfold_tests::backend::{builder, smallest_workspace};
use rankfold_tests::data::{Float, Type, awkward};
use rankfold_tests::guarded::Guarded;
use rankfold_tests::kernels::BUILDING_BLOCKS;
use rankfold_tests::on_both;
use rankfold_tests::property::{check, schedules};
use rankfold_tests::reference::{all_reduce, assert_all_ranks};

use crate::bootstrap::processes::rig::assert_error;
use crate::failures::bad_input::assert_refused;

type SumArgs<E> = Args<E, E, AllReduce<E>>;

/// One rank's kernel and buffers.
struct Side<T: KernelElement> {
    function: Function<SumArgs<T::InKernel>>,
    input: Guarded<T>,
    output: Guarded<T>,
}

impl<T: Float + KernelElement<InKernel = E>, E: Summable + Send + Sync + 'static> Side<T>
where
    Sum<E>: Entry<Args = SumArgs<E>>,
{
    fn new(comm: &Communicator, len: usize) -> Self {
        let [input, output] =
            [0, 1].map(|side| Guarded::at(comm.queue(), len, (comm.rank() + side) % 2));
        Self {
            function: comm.queue().device().load::<Sum<E>>(BUILDING_BLOCKS).unwrap(),
            input,
            output,
        }
    }

    fn launch(&mut self, comm: &mut Communicator, shape: Shape) -> Result<()> {
        let (len, mut launch) =
            (self.input.view().len(), self.function.launch(comm.queue(), shape));
        let (input, output) =
            (launch.read(self.input.view())?, launch.write(self.output.view_mut())?);
        // SAFETY: the PTX is this kernel's, which runs the all-reduce over the whole input.
        unsafe { launch.enqueue_with_all_reduce(comm, len, |extra| Args { input, output, extra }) }
    }

    /// In each round, a rank launches the kernel in a grid of its own, replays that, or makes the plain call. All
    /// make a call of another protocol after some rounds.
    fn check_rounds(ranks: &mut [Communicator], len: usize, rng: &mut fastrand::Rng) {
        let mut sides = Vec::from_iter(ranks.iter().map(|comm| Self::new(comm, len)));
        let mut others =
            Vec::from_iter(ranks.iter().map(|comm| comm.queue().zeros::<f32>(40).unwrap()));
        let capture = |(side, comm): (&mut Self, &mut Communicator)| {
            comm.queue().clone().capture(|| side.launch(comm, Shape::new(1, 32))).unwrap()
        };
        let graphs = Vec::from_iter(sides.iter_mut().zip(&mut *ranks).map(capture));
        for _ in 0..4 {
            let (inputs, has_other) =
                (Vec::from_iter(ranks.iter().map(|_| awkward::<T>(rng, len))), rng.bool());
            sides.iter_mut().zip(&inputs).for_each(|(side, values)| side.input.write(values));
            for (rank, (side, comm)) in sides.iter_mut().zip(&mut *ranks).enumerate() {
                match rng.u8(..4) {
                    0 => comm.all_reduce(
                        side.input.view(),
                        side.output.view_mut(),
                        Op::Sum.using(Algorithm::OneShot),
                    ),
                    1 => graphs[rank].replay(),
                    _ => side.launch(
                        comm,
                        Shape::new(
                            rng.u32(1..=side.function.max_grid(comm, 32, 0).unwrap().min(9)),
                            32,
                        ),
                    ),
                }
                .unwrap();
                if has_other {
                    comm.all_reduce_in_place(&mut others[rank], Op::Sum.using(Algorithm::Ring))
                        .unwrap();
                }
            }
            let outputs = Vec::from_iter(sides.iter().map(|side| side.output.read()));
            assert_all_ranks(&outputs, &all_reduce(Op::Sum.into(), &inputs), "the sums");
        }
    }
}

on_both! {
    fn it_has_the_plain_call_s_bits_in_any_mix_of_calls_grids_and_graphs(backend) {
        let worlds = select(&[1, 2, 3, 4, 5][..]).prop_flat_map(|world| (Just(world), schedules(world)));
        let lens = prop_oneof![1 => Just(0), 3 => 1..20usize, 3 => 0..backend.sized(1500, 40_000usize)];
        let strategy = (worlds, lens, select(&Type::ALL[..]), select(&[Link::Peer, Link::Peer, Link::Host][..]));
        check(30, strategy, |((world, (seed, schedule)), len, dtype, link)| {
            let settings = builder().link(link).multicast(link == Link::Peer && seed % 3 == 0);
            let (ranks, rng) = (&mut settings.for_devices(&backend.scheduled(seed, schedule).devices(world)).unwrap(), &mut fastrand::Rng::with_seed(seed));
            match dtype {
                Type::F32 => Side::<f32>::check_rounds(ranks, len, rng),
                Type::F16 => Side::<f16>::check_rounds(ranks, len, rng),
                Type::Bf16 => Side::<bf16>::check_rounds(ranks, len, rng),
            }
        });
    }

    fn a_peer_that_differs_or_stays_away_gives_an_error_and_poison(backend) {
        let mut ranks = builder().timeout(Duration::from_millis(200)).for_devices(&backend.devices(2)).unwrap();
        let mut sides = [(0, 100), (1, 108)].map(|(rank, len)| Side::<bf16>::new(&ranks[rank], len));
        for comes in [true, false] {
            sides[0].output.write(&[bf16::ONE; 100]);
            for rank in 0..1 + usize::from(comes) {
                sides[rank].launch(&mut ranks[rank], Shape::new(1, 32)).unwrap();
            }
            let text = assert_error!(ranks[0].queue().synchronize(), Error::Mismatch { peer: 1, .. } | Error::Timeout { peer: 1, .. });
            assert_eq!(text.contains("the length"), comes, "{text}");
            Communicator::reset_all(&mut ranks).unwrap();
            assert!(sides[0].output.is_poisoned(0..100));
        }
        Side::<f32>::check_rounds(&mut ranks, 50, &mut fastrand::Rng::with_seed(0));
    }

    fn what_could_not_be_resident_or_does_not_fit_is_refused(backend) {
        let mut ranks = builder().workspace_bytes(smallest_workspace(2)).for_devices(&backend.devices(2)).unwrap();
        let (mut side, mut long) = (Side::<f32>::new(&ranks[0], 8), Side::<f32>::new(&ranks[0], smallest_workspace(2) / 4));
        let (comm, one) = (&mut ranks[0], Shape::new(1, 32));
        let most = side.function.max_grid(comm, 32, 0).unwrap();
        assert_refused(side.launch(comm, Shape::new(most + 1, 32)), &format!("{most} at most, for all blocks to be resident"));
        assert_refused(side.launch(comm, Shape::new(1, 48)), "whole warps");
        assert_refused(side.launch(comm, Shape::new(2, 32).cluster(2)), "`cluster` is 2");
        assert_refused(long.launch(comm, one), "workspace takes at once");
        let mut three = [(); 3].map(|()| comm.queue().zeros::<f32>(1).unwrap());
        let mut launches = [comm.queue(), &Queue::new(comm.queue().device()).unwrap()].map(|queue| side.function.launch(queue, one));
        three.iter_mut().for_each(|buffer| _ = launches[0].write(buffer).unwrap());
        for (launch, cause) in launches.into_iter().zip(["2 at most", "`the launch` belongs to another"]) {
            // SAFETY: it is refused.
            assert_refused(unsafe { launch.enqueue_with_all_reduce(comm, 8, |_: AllReduce<f32>| unreachable!()) }, cause);
        }
        Side::<f32>::check_rounds(&mut ranks, 8, &mut fastrand::Rng::with_seed(0));
    }
}

#[test]
fn ptx_for_an_older_gpu_gets_no_clusters_and_no_multicast() {
    let emulator = Emulator::builder().gpus(2).build();
    let mut ranks = builder().multicast(true).for_devices(emulator.devices()).unwrap();
    let (mut side, queue) = (Side::<f32>::new(&ranks[0], 8), ranks[0].queue().clone());
    side.function = queue.device().load::<Sum<f32>>(Ptx::new(&[(80, "")])).unwrap();
    assert_refused(
        side.launch(&mut ranks[0], Shape::new(1, 32)),
        "for sm_90, in a group with multicast",
    );
    assert_refused(side.launch(&mut ranks[0], Shape::new(2, 32).cluster(2)), "PTX for sm_90");
}
