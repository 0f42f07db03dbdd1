//! The steps of ring and tree as operations of their own, and `copy_and_signal`.

use std::time::Duration;

use bytemuck::Pod;
use rankfold::{Link, Op, Queue, Schedule, Shape, Steps, ViewMut, f16};
use rankfold_kernels::Global;
use rankfold_test_kernels::observe::{self, Observe};
use rankfold_tests::backend::{Backend, builder};
use rankfold_tests::data::{Float, Type, any_bits, awkward};
use rankfold_tests::guarded::Guarded;
use rankfold_tests::kernels::{SUPPORT, Staller};
use rankfold_tests::method::OPS;
use rankfold_tests::reference::{self, assert_same, assert_same_bytes};
use rankfold_tests::{on_both, with_type};

use crate::failures::bad_input::{alias, assert_refused};

/// A queue with its steps, and a source of data.
struct Bench {
    queue: Queue,
    steps: Steps,
    rng: fastrand::Rng,
}

impl Bench {
    fn new(backend: Backend) -> Self {
        let queue = Queue::new(&backend.device()).unwrap();
        Self { steps: Steps::new(&queue).unwrap(), queue, rng: fastrand::Rng::with_seed(1) }
    }

    fn holding<T: Pod>(&self, values: &[T], offset: usize) -> Guarded<T> {
        let mut buffer = Guarded::at(&self.queue, values.len(), offset);
        buffer.write(values);
        buffer
    }

    /// Folds `rows` both as separate buffers and as one array, and compares with `expected`. With a
    /// `skew` of 0 every buffer is aligned.
    fn assert_folds<T: Float>(&self, rows: &[Vec<T>], op: Op, skew: usize, expected: &[T]) {
        let what =
            format!("{op} of {} × {} {:?}, skew {skew}", rows.len(), expected.len(), T::TYPE);
        let output = || Guarded::at(&self.queue, expected.len(), skew / 2);
        let (array, mut folded) = (self.holding(&rows.concat(), skew), output());
        self.steps.fold_rows(array.view(), folded.view_mut(), op).unwrap();
        assert_same(&folded.read(), expected, &format!("rows, {what}"));
        assert_same_bytes(&array.read(), &rows.concat(), &format!("the input, {what}"));
        if rows.len() <= 64 {
            // They lie in one allocation, backwards and with gaps.
            let stride = expected.len().next_multiple_of(8) + 8 + skew;
            let padded = |row: &Vec<T>| {
                row.iter()
                    .copied()
                    .chain([T::narrow(f32::NAN)].into_iter().cycle())
                    .take(stride)
                    .collect::<Vec<_>>()
            };
            let all = self.holding(&rows.iter().rev().flat_map(padded).collect::<Vec<_>>(), 0);
            let view =
                |k: usize| all.view().slice(k * stride..k * stride + expected.len()).unwrap();
            let (inputs, mut folded) =
                ((0..rows.len()).rev().map(view).collect::<Vec<_>>(), output());
            self.steps.fold(&inputs, folded.view_mut(), op).unwrap();
            assert_same(&folded.read(), expected, &format!("buffers, {what}"));
        }
    }

    fn check_fold<T: Float>(&mut self, count: usize, len: usize, op: Op, skew: usize) {
        // Among many rows, one NaN or one tiny factor would hide all the others.
        let mut row = |_| match count {
            ..=9 => awkward(&mut self.rng, len),
            _ => (0..len).map(|_| T::narrow(0.9 + self.rng.f32() / 5.0)).collect(),
        };
        let rows: Vec<Vec<T>> = (0..count).map(&mut row).collect();
        self.assert_folds(&rows, op, skew, &reference::all_reduce(op.into(), &rows));
    }

    fn check_combine<T: Float>(&mut self, len: usize, offset: usize, op: Op, skew: usize) {
        let (mut values, theirs) =
            (awkward::<T>(&mut self.rng, offset + len + 5), awkward(&mut self.rng, len));
        let (mut data, received) = (self.holding(&values, 0), self.holding(&theirs, skew));
        self.steps.combine(data.view_mut(), offset, received.view(), op).unwrap();
        let part = &mut values[offset..offset + len];
        part.copy_from_slice(&reference::all_reduce(op.into(), &[part.to_vec(), theirs.clone()]));
        let what = format!("{op} of {len} {:?} at {offset}", T::TYPE);
        assert_same(&data.read(), &values, &what);
        assert_same_bytes(&received.read(), &theirs, &what);
    }

    /// Both operations that copy.
    fn check_copies<T: Pod>(&mut self, len: usize, offset: usize, skew: usize) {
        let (mut values, theirs) =
            (any_bits::<T>(&mut self.rng, offset + len + 5), any_bits(&mut self.rng, len));
        let (mut data, received) = (self.holding(&values, 0), self.holding(&theirs, skew));
        let (mut to, mut flag) = (Guarded::at(&self.queue, len, offset), self.holding(&[0], skew));
        self.steps.place(data.view_mut(), offset, received.view()).unwrap();
        self.steps
            .copy_and_signal(received.view(), to.view_mut(), flag.view_mut(), u32::MAX)
            .unwrap();
        values[offset..offset + len].copy_from_slice(&theirs);
        let what = format!("{len} × {} bytes at {offset}, skew {skew}", size_of::<T>());
        assert_same_bytes(&data.read(), &values, &format!("placing {what}"));
        assert_same_bytes(&to.read(), &theirs, &format!("signalling {what}"));
        assert_eq!(flag.read(), [u32::MAX], "{what}");
    }
}

on_both! {
    fn combine_changes_only_its_part(backend) {
        let mut bench = Bench::new(backend);
        for turn in 0..30 {
            let len = [0, 1, 7, 8, 512, 1031, 2056][turn % 7];
            let (offset, skew) = [(0, 0), (8, 1), (3, 0), (21, 2)][turn % 4];
            with_type!(Type::ALL[turn % 3], T => bench.check_combine::<T>(len, offset, OPS[turn % 5], skew));
        }
    }

    fn copies_keep_every_bit_at_any_length_and_offset(backend) {
        let mut bench = Bench::new(backend);
        for offset in 0..16 {
            bench.check_copies::<u8>([0, 1, 15, 16, 17, 8193][offset % 6], offset, 5 * offset % 16);
        }
        for (len, offset, skew) in [(0, 0, 0), (1, 1, 0), (4096, 0, 0), (2051, 3, 1)] {
            bench.check_copies::<f16>(len, offset, skew);
            bench.check_copies::<[u8; 3]>(len, offset, skew);
            bench.check_copies::<f32>(len, offset, skew);
            bench.check_copies::<u128>(len, offset, skew);
        }
    }

    fn any_number_of_buffers_folds_in_order(backend) {
        let mut bench = Bench::new(backend);
        for count in 1..=64 {
            let op = [Op::Sum, Op::Average][count % 2];
            with_type!(Type::ALL[count % 3], T => bench.check_fold::<T>(count, 37 + count, op, count % 5));
        }
    }

    fn every_operator_and_type_folds_at_any_length(backend) {
        let mut bench = Bench::new(backend);
        for turn in 0..30 {
            let (count, len) = ([1, 2, 5, 9][turn % 4], [1, 7, 8, 512, 1031, 1024, 2056][turn % 7]);
            with_type!(Type::ALL[turn % 3], T => bench.check_fold::<T>(count, len, OPS[turn % 5], turn / 15 * 3));
        }
        bench.check_fold::<f32>(3, 0, Op::Sum, 0);
    }

    fn thousands_of_rows_fold_in_order(backend) {
        let mut bench = Bench::new(backend);
        for (count, len, op) in
            [(65, 40, Op::Product), (1000, 3, Op::Min), (4099, 9, Op::Sum), (70_001, 1, Op::Average)]
        {
            bench.check_fold::<f32>(count, len, op, 1);
        }
    }

    fn a_fold_rounds_once_and_a_combine_each_time(backend) {
        let bench = Bench::new(backend);
        let row = |value| vec![f16::from_f32(value); 11];
        bench.assert_folds(&[2048.0, 1.0, 1.0].map(row), Op::Sum, 0, &row(2050.0));
        bench.assert_folds(&[60_000.0, 60_000.0, -60_000.0].map(row), Op::Sum, 0, &row(60_000.0));
        bench.assert_folds(&[60_000.0; 3].map(row), Op::Average, 0, &row(60_000.0));
        let (mut data, ones) = (bench.holding(&row(2048.0), 0), bench.holding(&row(1.0), 0));
        for _ in 0..2 {
            bench.steps.combine(data.view_mut(), 0, ones.view(), Op::Sum).unwrap();
        }
        assert_eq!(data.read(), row(2048.0));
    }

    fn nan_signed_zeros_and_subnormals_are_kept(backend) {
        let bench = Bench::new(backend);
        let (nan, tiny) = (f32::NAN, f32::MIN_POSITIVE);
        let rows = [vec![nan, 1.0, -0.0, 0.0, -0.0, -1.5 * tiny], vec![1.0, nan, 0.0, -0.0, -0.0, tiny]];
        for (op, expected) in [
            (Op::Max, [nan, nan, 0.0, 0.0, -0.0, tiny]),
            (Op::Min, [nan, nan, -0.0, -0.0, -0.0, -1.5 * tiny]),
            (Op::Sum, [nan, nan, 0.0, 0.0, -0.0, -0.5 * tiny]),
            (Op::Product, [nan, nan, -0.0, -0.0, 0.0, -0.0]),
        ] {
            bench.assert_folds(&rows, op, 0, &expected);
            bench.assert_folds(&rows[..1], op, 1, &rows[0]);
            let [mut data, received] = [0, 1].map(|row| bench.holding(&rows[row], 0));
            bench.steps.combine(data.view_mut(), 0, received.view(), op).unwrap();
            assert_same(&data.read(), &expected, &format!("combining by {op}"));
        }
    }

    fn a_fold_may_repeat_an_input_and_replace_it(backend) {
        let Bench { queue, steps, .. } = Bench::new(backend);
        let [a, b] = [1.0f32, 10.0].map(|value| queue.upload(&[value; 1001]).unwrap());
        steps.fold(&[(&a).into(), (&b).into(), (&b).into()], alias(&b, 0, 1001), Op::Sum).unwrap();
        assert_eq!(b.to_vec().unwrap(), [21.0; 1001]);
    }

    fn a_graph_replays_every_step_and_keeps_its_buffers(backend) {
        let Bench { queue, steps, .. } = Bench::new(backend);
        let [mut input, mut total] = [(); 2].map(|()| queue.zeros::<f32>(2).unwrap());
        let [mut rows, mut sum, mut most] = [4, 2, 2].map(|len| queue.upload(&vec![1.0f32; len]).unwrap());
        let (floor, mut flag) = (queue.upload(&[5.0f32; 2]).unwrap(), queue.zeros(1).unwrap());
        let mut sent = queue.zeros(2).unwrap();
        let graph = queue.capture(|| {
            steps.place(&mut rows, 2, &input)?;
            steps.fold_rows(&rows, &mut sum, Op::Sum)?;
            steps.fold(&[(&floor).into(), (&sum).into()], &mut most, Op::Max)?;
            steps.combine(&mut total, 0, &most, Op::Sum)?;
            steps.copy_and_signal(&total, &mut sent, &mut flag, 3)
        });
        drop((steps, rows, sum, most, floor, total));
        assert_eq!(flag.to_vec().unwrap(), [0]);
        for (values, expected) in [([1.0, 10.0], [5.0, 11.0]), ([20.0, 2.0], [26.0, 16.0])] {
            input.write(&values).unwrap();
            flag.write(&[0]).unwrap();
            graph.as_ref().unwrap().replay().unwrap();
            assert_eq!((sent.to_vec().unwrap(), flag.to_vec().unwrap()), (expected.to_vec(), vec![3]));
        }
    }

    fn bad_input_is_refused_and_writes_nothing(backend) {
        let Bench { queue, steps, .. } = Bench::new(backend);
        let [mut empty, mut two, mut five] = [0, 2, 5].map(|len| queue.upload(&vec![1.0f32; len]).unwrap());
        let [mut flag, mut words] = [1, 2].map(|len| queue.zeros::<u32>(len).unwrap());
        let other = Queue::new(queue.device()).unwrap();
        let (mut foreign, mut foreign_flag) = (other.zeros::<f32>(2).unwrap(), other.zeros(1).unwrap());
        let too_many = queue.zeros::<f16>((1 << 24) + 1).unwrap();
        for (outcome, cause) in [
            (
                steps.combine(&mut five, 4, &two, Op::Sum),
                "`offset` is 4, but must be such that 2 values fit into 5",
            ),
            (steps.combine(&mut five, usize::MAX, &two, Op::Sum), "`offset`"),
            (steps.combine(&mut five, 0, &foreign, Op::Sum), "`received` belongs to another queue"),
            (
                steps.combine(alias(&five, 0, 5), 1, &alias(&five, 0, 2), Op::Sum),
                "`received` and `data` overlap",
            ),
            (steps.place(&mut two, 0, &five), "5 values fit into 2"),
            (steps.place(&mut two, 3, &empty), "`offset` is 3"),
            (steps.place(&mut foreign, 0, &two), "`data` belongs to another queue"),
            (steps.place(alias(&five, 0, 5), 1, &alias(&five, 2, 2)), "`received` and `data` overlap"),
            (steps.fold(&[], &mut two, Op::Sum), "`inputs` is 0 buffers, but must be from 1 to 64"),
            (steps.fold(&[five.slice(..2).unwrap(); 65], &mut two, Op::Sum), "`inputs` is 65 buffers"),
            (steps.fold(&[(&five).into()], &mut two, Op::Sum), "`inputs` has 5 elements, but 2 are needed"),
            (steps.fold(&[(&foreign).into()], &mut two, Op::Sum), "`inputs` belongs to another queue"),
            (steps.fold(&[(&two).into()], &mut foreign, Op::Sum), "`output` belongs to another queue"),
            (
                steps.fold(&[five.slice(..2).unwrap()], alias(&five, 1, 2), Op::Sum),
                "`inputs` and `output` overlap",
            ),
            (
                steps.fold_rows(&five, &mut two, Op::Sum),
                "`input` is 5 values long, but must be from 1 to 2^24 rows of 2",
            ),
            (steps.fold_rows(&empty, &mut two, Op::Sum), "`input` is 0 values long"),
            (steps.fold_rows(&two, &mut empty, Op::Sum), "rows of 0"),
            (
                steps.fold_rows(&too_many, &mut queue.zeros(1).unwrap(), Op::Sum),
                "`input` is 16777217 values long",
            ),
            (steps.fold_rows(&five, alias(&five, 4, 1), Op::Sum), "`input` and `output` overlap"),
            (steps.fold_rows(&foreign, &mut two, Op::Sum), "`input` belongs to another queue"),
            (steps.copy_and_signal(&two, &mut five, &mut flag, 1), "`to` has 5 elements, but 2 are needed"),
            (
                steps.copy_and_signal(&two, alias(&five, 0, 2), &mut words, 1),
                "`flag` has 2 elements, but 1 are needed",
            ),
            (steps.copy_and_signal(&two, &mut foreign, &mut flag, 1), "`to` belongs to another queue"),
            (
                steps.copy_and_signal(&two, alias(&five, 0, 2), &mut foreign_flag, 1),
                "`flag` belongs to another queue",
            ),
            (
                steps.copy_and_signal(&alias(&five, 1, 2), alias(&five, 0, 2), &mut flag, 1),
                "`from` and `to` overlap",
            ),
            (
                steps.copy_and_signal(&flag, alias(&words, 0, 1), alias(&words, 0, 1), 1),
                "`flag` and `to` overlap",
            ),
        ] {
            assert_refused(outcome, cause);
        }
        // SAFETY: no view comes of it.
        assert_refused(
            unsafe { ViewMut::<u32>::from_remote_parts(&queue, words.address() + 2, 1) },
            "aligned to 4 bytes",
        );
        assert_eq!([flag, words].map(|buffer| buffer.to_vec().unwrap()).concat(), [0; 3]);

        // Another part of the same buffer is no overlap.
        steps.combine(alias(&five, 0, 5), 3, &alias(&five, 1, 2), Op::Sum).unwrap();
        assert_eq!(
            [two, five].map(|buffer| buffer.to_vec().unwrap()).concat(),
            [1.0, 1.0, 1.0, 1.0, 1.0, 2.0, 2.0]
        );
    }

    /// The observer is already polling, on another queue, when the copy into its memory starts.
    fn whoever_sees_the_flag_sees_all_the_data(backend) {
        const SAMPLES: usize = 64;
        let len = backend.sized(20_000, 1 << 24);
        let values: Vec<_> = (1..=len as u32).collect();
        let expected: Vec<_> = (0..SAMPLES).map(|i| values[len - 1 - i * (len / SAMPLES)]).collect();
        let schedules =
            [Schedule::Random, Schedule::ReversedBlocks, Schedule::Starve(0), Schedule::Starve(1)];
        for (seed, schedule) in (0..backend.sized(4, 1)).zip(schedules) {
            let ranks = builder()
                .link(Link::Peer)
                .for_devices(&backend.scheduled(seed, schedule).devices(2))
                .unwrap();
            let [sender, receiver] = [0, 1].map(|rank| ranks[rank].queue());
            let (steps, staller) = (Steps::new(sender).unwrap(), Staller::new(sender));
            let observer = receiver.device().load::<Observe>(SUPPORT).unwrap();
            let from = sender.upload(&values).unwrap();
            let [data, flag, samples] =
                [len, 1, SAMPLES].map(|len| ranks[1].registered_zeros::<u32>(len).unwrap());
            receiver.synchronize().unwrap();

            let args = observe::Args {
                flag: Global::new(flag.address()),
                data: Global::new(data.address()),
                samples: Global::new(samples.address()),
                len: len as u64,
                patience_ns: 5_000_000_000,
                value: 9,
            };
            // SAFETY: the buffers are what `Args` says, and outlive the wait below. The sender
            // reaches them, and the observer reads the data only behind the flag.
            let [to, signal] = unsafe {
                receiver.launch(&observer, Shape::new(1, SAMPLES as u32), &args).unwrap();
                [&data, &flag]
                    .map(|buffer| ViewMut::from_remote_parts(sender, buffer.address(), buffer.len()).unwrap())
            };
            staller.stall(Duration::from_millis(1));
            steps.copy_and_signal(&from, to, signal, 9).unwrap();
            assert_eq!(samples.to_vec().unwrap(), expected, "{schedule:?}");
            sender.synchronize().unwrap();
        }
    }
}
