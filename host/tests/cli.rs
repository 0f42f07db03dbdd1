//! The `rankfold` command, as a user runs it. `RANKFOLD_BIN` names the binary if it has been moved.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs, ptr};

use rankfold::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

/// A name, a type, a shape and data.
type Tensor<'a> = (&'a str, Dtype, &'a [usize], &'a [u8]);

fn file_of<'a>(tensors: &[Tensor<'a>]) -> Vec<u8> {
    let view = |&(name, dtype, shape, data): &Tensor<'a>| {
        (name.to_owned(), TensorView::new(dtype, shape.to_vec(), data).unwrap())
    };
    safetensors::serialize(tensors.iter().map(view), None).unwrap()
}

fn two_ranks() -> Vec<u8> {
    file_of(&[("input", Dtype::F32, &[2, 1], bytemuck::cast_slice(&[1.0f32, 2.0]))])
}

/// A folder with a file `in`, and a file `out` that holds "old".
struct Folder(tempfile::TempDir);

impl Folder {
    fn new(input: &[u8]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        fs::write(folder.path("in"), input).unwrap();
        fs::write(folder.path("out"), "old").unwrap();
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command<S: AsRef<OsStr>>(&self, args: impl IntoIterator<Item = S>) -> Command {
        let binary = env::var_os("RANKFOLD_BIN").unwrap_or(env!("CARGO_BIN_EXE_rankfold").into());
        let mut command = Command::new(binary);
        command.current_dir(self.0.path()).args(args);
        command
    }

    /// Returns what the command said, after checking that `out` holds exactly `expected`.
    #[track_caller]
    fn assert_gives(&self, flags: &[&str], expected: &[Tensor<'_>]) -> String {
        let result =
            self.command(["allreduce", "in", "--out", "out"].iter().chain(flags)).output().unwrap();
        let message = String::from_utf8(result.stderr).unwrap();
        assert!(result.status.success(), "{message}");
        let bytes = fs::read(self.path("out")).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        assert_eq!(file.len(), expected.len());
        for &(name, dtype, shape, data) in expected {
            let tensor = file.tensor(name).unwrap();
            assert_eq!(
                (tensor.dtype(), tensor.shape(), tensor.data()),
                (dtype, shape, data),
                "{name}"
            );
        }
        message
    }

    #[track_caller]
    fn printed<S: AsRef<OsStr>>(&self, args: impl IntoIterator<Item = S>) -> String {
        let result = self.command(args).output().unwrap();
        assert!(result.status.success(), "{}", String::from_utf8_lossy(&result.stderr));
        String::from_utf8(result.stdout).unwrap()
    }

    #[track_caller]
    fn assert_fails(&self, command: &mut Command, cause: &str) {
        let result = command.output().unwrap();
        let message = String::from_utf8(result.stderr).unwrap();
        assert_eq!(result.status.code(), Some(1), "{message}");
        assert!(message.contains(cause), "{message:?} does not say {cause:?}");
        assert_eq!(message.lines().count(), 1, "{message}");
        assert_eq!(fs::read(self.path("out")).unwrap(), b"old");
        assert_eq!(fs::read_dir(self.0.path()).unwrap().count(), 2, "a file was left behind");
    }

    #[track_caller]
    fn assert_refuses(&self, flags: &[&str], cause: &str) {
        self.assert_fails(self.command(["allreduce", "in", "--out", "out"]).args(flags), cause);
    }
}

fn check_sums(device: &str) -> String {
    let values = [1.0, -0.0, 2048.0, 2.0, -0.0, 1.0, 4.0, -0.0, 15.0];
    let sums = [7.0, -0.0, 2064.0].repeat(3);
    let encode = |dtype, values: &[f32]| -> Vec<u8> {
        let one = |&value: &f32| match dtype {
            Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        values.iter().flat_map(one).collect()
    };
    let mut message = String::new();
    for (dtype, algorithm) in
        [(Dtype::F32, "auto"), (Dtype::F16, "one-shot"), (Dtype::BF16, "two-shot")]
    {
        let input = encode(dtype, &values);
        let folder = Folder::new(&file_of(&[
            ("a", Dtype::U8, &[1], &[7]),
            ("input", dtype, &[3, 1, 3], &input),
        ]));
        let flags = ["--device", device, "--algorithm", algorithm];
        message =
            folder.assert_gives(&flags, &[("output", dtype, &[3, 1, 3], &encode(dtype, &sums))]);
    }
    message
}

#[test]
fn sums_every_type_on_the_emulator() {
    assert!(check_sums("emulator").contains("on the emulator"));
}

#[cfg(feature = "cuda")]
#[test]
fn sums_every_type_on_the_gpu() {
    assert!(check_sums("cuda").contains("on GPU 0"));
}

#[test]
fn sums_integers_doubles_and_fp8_and_refuses_what_only_floats_have() {
    let cases: [(Dtype, &[u8], &[u8]); 9] = [
        (Dtype::I8, &[0xFF, 0xFF], &[0xFE]),
        (Dtype::U8, &[255, 0], &[255]),
        (Dtype::I32, bytemuck::bytes_of(&[-1i32, 0]), &[0xFF; 4]),
        (Dtype::U32, bytemuck::bytes_of(&[(1u32 << 24) + 1, 2]), &[3, 0, 0, 1]),
        (Dtype::I64, bytemuck::bytes_of(&[i64::MAX, 1]), &i64::MIN.to_le_bytes()),
        (Dtype::U64, bytemuck::bytes_of(&[u64::MAX - 1, 1]), &[0xFF; 8]),
        (Dtype::F64, bytemuck::bytes_of(&[0.1, 0.2]), &0.30000000000000004f64.to_le_bytes()),
        (Dtype::F8_E4M3, &[0x38, 0x38], &[0x40]),
        (Dtype::F8_E5M2, &[0x3C, 0x3C], &[0x40]),
    ];
    for (dtype, input, sum) in cases {
        let folder = Folder::new(&file_of(&[("input", dtype, &[2, 1], input)]));
        folder.assert_refuses(&["--codec", "q8"], "F32, F16 or BF16 for a norm or a codec");
        folder.assert_refuses(
            &["--device", "emulator", "--algorithm", "ring"],
            "`algorithm` is ring",
        );
        for algorithm in ["auto", "one-shot", "two-shot"] {
            folder.assert_gives(
                &["--device", "emulator", "--algorithm", algorithm],
                &[("output", dtype, &[2, 1], &sum.repeat(2))],
            );
        }
    }
}

#[test]
fn every_algorithm_takes_every_operator_on_both_links() {
    let data = bytemuck::cast_slice::<f32, u8>;
    let folder = Folder::new(&file_of(&[("input", Dtype::F32, &[3, 1], data(&[2.0, -1.0, 5.0]))]));
    let ops = [("sum", 6.0), ("avg", 2.0), ("product", -10.0), ("min", -1.0), ("max", 5.0)];
    for (algorithm, link) in [("pull", "peer"), ("ring", "host"), ("tree", "peer")] {
        for (op, result) in ops {
            let flags =
                ["--device", "emulator", "--algorithm", algorithm, "--op", op, "--link", link];
            let said =
                folder.assert_gives(&flags, &[("output", Dtype::F32, &[3, 1], data(&[result; 3]))]);
            assert!(said.contains(&format!("through {link} memory")), "{said}");
        }
    }
}

#[test]
fn a_codec_is_shown_beside_the_exact_result() {
    let data = bytemuck::cast_slice::<f32, u8>;
    let input = [8.0, 0.0, 1.25, 0.0, 0.0, 0.0];
    let folder = Folder::new(&file_of(&[("input", Dtype::F32, &[2, 3], data(&input))]));
    let flags = ["--device", "emulator", "--codec", "q4"];
    folder
        .assert_gives(&flags, &[("output", Dtype::F32, &[2, 3], data(&[8.0, 0.0, 1.0].repeat(2)))]);
    let table = folder.printed(["allreduce", "in", "--out", "out"].iter().chain(&flags));
    let rows: Vec<Vec<_>> =
        table.lines().skip(1).map(|row| row.split_whitespace().collect()).collect();
    // 10 log10((8² + 1.25²) / 0.25²) is 30.2.
    assert_eq!(rows, [["exact", "inf", "12", "0"], ["q4", "30.2", "1152", "0"]]);
}

#[test]
fn a_lossy_codec_refuses_what_it_cannot_do() {
    let folder = Folder::new(&two_ranks());
    let refuses = |flag, value, cause| {
        folder.assert_refuses(&["--device", "emulator", "--codec", "q8", flag, value], cause)
    };
    refuses("--op", "max", "`op` is max, but must be sum or average with the codec q8");
    refuses("--algorithm", "ring", "`algorithm` is ring");
}

#[test]
fn a_soak_checks_its_calls_and_looks_for_leaks() {
    let folder = Folder::new(&[]);
    let said =
        folder.printed(["soak", "--seconds", "2", "--seed", "5", "--ranks", "4", "--cycles", "6"]);
    assert!(
        said.contains("groups: none wrong, and no hang") && !said.contains("\n0 calls"),
        "{said}"
    );
    assert!(
        said.contains(" planted faults: every rank") && !said.contains("\n0 planted"),
        "{said}"
    );
    assert!(said.contains("6 cycles of create and drop added"), "{said}");
}

#[test]
fn a_progress_bar_shows_on_a_terminal_and_nowhere_else() {
    let folder = Folder::new(&[]);
    let soak = || {
        let mut command =
            folder.command(["soak", "--seconds", "1", "--ranks", "2", "--cycles", "1"]);
        command.args(["--device", "emulator"]).env("TERM", "xterm").stdout(Stdio::null());
        command
    };
    assert_eq!(soak().output().unwrap().stderr, b"");

    let (mut ours, mut theirs) = (0, 0);
    // SAFETY: the pointers are to locals or null, and each descriptor gets one owner.
    let [mut screen, terminal] = unsafe {
        assert_eq!(
            libc::openpty(&mut ours, &mut theirs, ptr::null_mut(), ptr::null(), ptr::null()),
            0
        );
        [ours, theirs].map(|fd| fs::File::from_raw_fd(fd))
    };
    let mut child = soak().stderr(terminal).spawn().unwrap();
    let mut shown = [0; 16];
    screen.read_exact(&mut shown).unwrap();
    assert!(child.wait().unwrap().success());
    assert!(String::from_utf8_lossy(&shown).contains("00:00:0"), "{shown:?}");
}

#[test]
fn the_variable_turns_logging_on() {
    let folder = Folder::new(&two_ranks());
    let said = |level| {
        let mut command =
            folder.command(["allreduce", "in", "--out", "out", "--device", "emulator"]);
        String::from_utf8(command.env("RANKFOLD_LOG", level).output().unwrap().stderr).unwrap()
    };
    let log = said("info");
    for event in ["the link is peer memory, because", "all-reduce of 1 × f32 (sum): one-shot"] {
        assert!(log.contains(event), "{log}");
    }
    assert_eq!([said(""), said("warn")].map(|log| log.lines().count()), [1, 1]);
    assert!(said("loud").contains("must be off, error, warn or info"));
}

#[test]
fn info_shows_the_table_in_use() {
    let folder = Folder::new(br#"{"rankfold_tuning": 1, "groups": []}"#);
    assert!(folder.printed(["info"]).ends_with(&rankfold::Tuning::default().to_string()));
    assert!(folder.printed(["info", "--tuning", "in"]).ends_with("\"groups\":[\n]}\n"));
    folder.assert_fails(
        &mut folder.command(["info", "--tuning", "out"]),
        "cannot use the tuning table: out",
    );
    Folder::new(&two_ranks())
        .assert_refuses(&["--tuning", "out"], "cannot use the tuning table: out");
}

#[test]
fn takes_one_value_for_each_rank_and_none() {
    let data = bytemuck::cast_slice::<f32, u8>;
    let scalars = Folder::new(&file_of(&[("input", Dtype::F32, &[2], data(&[1.0, 2.0]))]));
    scalars.assert_gives(&[], &[("output", Dtype::F32, &[2], data(&[3.0, 3.0]))]);
    let empty = Folder::new(&file_of(&[("input", Dtype::F16, &[4, 0], &[])]));
    empty.assert_gives(&[], &[("output", Dtype::F16, &[4, 0], &[])]);
}

#[test]
fn a_bad_file_gives_one_line_and_leaves_the_output_alone() {
    let good = two_ranks();
    for (input, cause) in [
        (Vec::new(), "truncated"),
        (good[..20].to_vec(), "truncated"),
        (good[..good.len() - 1].to_vec(), "truncated"),
        (b"rank,value\n0,1.0\n".to_vec(), "not a safetensors file"),
        (b"PK\x03\x04\x00\x00\x08\x08archive/data.pkl".to_vec(), "with safetensors' `save_file`"),
        (b"\x93NUMPY\x01\x00v\x00{'descr': '<f4'}".to_vec(), "NumPy"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "`git lfs pull`"),
        ([&good[..], &[0]].concat(), "padded"),
        (file_of(&[("other", Dtype::F32, &[1], &[0; 4])]), "no tensor named `input`"),
        (file_of(&[("input", Dtype::F32, &[], &[0; 4])]), "shape []"),
        (file_of(&[("input", Dtype::F32, &[0, 4], &[])]), "shape [0, 4]"),
        (file_of(&[("input", Dtype::F16, &[65], &[0; 130])]), "1 to 64 ranks"),
        (file_of(&[("input", Dtype::I16, &[2], &[0; 4])]), "is I16"),
    ] {
        Folder::new(&input).assert_refuses(&[], cause);
    }
}

/// A folder whose sparse file has `input` [2, `len`] in `f32`, all zeros, behind a tensor of
/// `other_bytes`.
fn sparse_file(len: u64, other_bytes: u64) -> Folder {
    let end = other_bytes + 8 * len;
    let header = format!(
        r#"{{"other":{{"dtype":"U8","shape":[{other_bytes}],"data_offsets":[0,{other_bytes}]}},
            "input":{{"dtype":"F32","shape":[2,{len}],"data_offsets":[{other_bytes},{end}]}}}}"#
    );
    let folder = Folder::new(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat());
    let file = fs::File::options().write(true).open(folder.path("in")).unwrap();
    file.set_len(8 + header.len() as u64 + end).unwrap();
    folder
}

#[test]
fn only_what_is_needed_is_read_and_a_lack_of_memory_gives_one_line() {
    let within_a_gigabyte = |folder: &Folder| {
        let mut command =
            folder.command(["allreduce", "in", "--out", "out", "--device", "emulator"]);
        let limit = libc::rlimit { rlim_cur: 1 << 30, rlim_max: 1 << 30 };
        // SAFETY: the child makes one system call, with a pointer to its own copy of the limit.
        unsafe { command.pre_exec(move || Ok(_ = libc::setrlimit(libc::RLIMIT_AS, &limit))) };
        command
    };
    let folder = sparse_file(4, 3 << 30);
    assert!(within_a_gigabyte(&folder).status().unwrap().success());
    let output = fs::read(folder.path("out")).unwrap();
    assert_eq!(
        SafeTensors::deserialize(&output).unwrap().tensor("output").unwrap().data(),
        [0; 32]
    );

    for input_bytes in [600 << 20, 3 << 30] {
        let folder = sparse_file(input_bytes / 8, 0);
        folder.assert_fails(&mut within_a_gigabyte(&folder), "out of memory");
    }
}

#[test]
fn the_input_may_be_a_pipe() {
    let data = bytemuck::cast_slice::<f32, u8>;
    let other = ("a", Dtype::F64, &[2][..], &[9; 16][..]);
    let file = file_of(&[other, ("input", Dtype::F32, &[2], data(&[1.0, 2.0]))]);
    let folder = Folder::new(&[]);
    let mut command =
        folder.command(["allreduce", "/dev/stdin", "--out", "out", "--device", "emulator"]);
    let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(&file).unwrap();
    assert!(child.wait().unwrap().success());
    assert!(fs::read(folder.path("out")).unwrap().ends_with(data(&[3.0, 3.0])));
}

#[test]
fn a_bad_path_gives_one_line() {
    let folder = Folder::new(&two_ranks());
    for (input, output, cause) in [
        ("no\nsuch", "out", "cannot read no"),
        (".", "out", "it is a folder"),
        ("in", "nowhere/out", "folder does not exist"),
        ("in", ".", "not a regular file"),
    ] {
        folder.assert_fails(&mut folder.command(["allreduce", input, "--out", output]), cause);
    }
}

#[test]
fn asking_for_a_gpu_where_there_is_none_says_why() {
    let cause = if cfg!(feature = "cuda") { "no GPU is visible" } else { "feature `cuda`" };
    let folder = Folder::new(&two_ranks());
    for args in
        [&["allreduce", "in", "--out", "out", "--device", "cuda"][..], &["bench"], &["tune"]]
    {
        folder.assert_fails(folder.command(args).env("CUDA_VISIBLE_DEVICES", ""), cause);
    }
}

fn norm_file(residual: (Dtype, &[usize]), weight: (Dtype, &[usize])) -> Vec<u8> {
    let data = bytemuck::cast_slice::<f32, u8>;
    file_of(&[
        ("input", Dtype::F32, &[2, 1, 2], data(&[1.0, -1.0, 1.5, 0.0])),
        ("residual", residual.0, residual.1, data(&[0.5, -2.0])),
        ("weight", weight.0, weight.1, data(&[1.0, 2.0])),
    ])
}

#[test]
fn the_norm_writes_the_output_and_the_residual() {
    let data = bytemuck::cast_slice::<f32, u8>;
    let folder = Folder::new(&norm_file((Dtype::F32, &[1, 2]), (Dtype::F32, &[2])));
    // The mean square is 9, so the scale is 1 / sqrt(9 + 7).
    for algorithm in ["one-shot", "two-shot"] {
        folder.assert_gives(
            &["--norm", "--eps", "7", "--algorithm", algorithm],
            &[
                ("output", Dtype::F32, &[2, 1, 2], data(&[0.75, -1.5, 0.75, -1.5])),
                ("residual", Dtype::F32, &[2, 1, 2], data(&[3.0, -3.0, 3.0, -3.0])),
            ],
        );
    }
}

#[test]
fn the_norm_refuses_what_does_not_match_the_input() {
    let (residual, weight) = ((Dtype::F32, &[1, 2][..]), (Dtype::F32, &[2][..]));
    for (input, eps, cause) in [
        (two_ranks(), "1", "needs [ranks, rows, hidden]"),
        (file_of(&[("input", Dtype::F32, &[1, 1, 1], &[0; 4])]), "1", "no tensor named `residual`"),
        (
            norm_file((Dtype::F32, &[2, 1]), weight),
            "1",
            "`residual` is F32 [2, 1], but must be F32 [1, 2]",
        ),
        (norm_file(residual, (Dtype::I32, &[2])), "1", "`weight` is I32 [2], but must be F32 [2]"),
        (norm_file(residual, weight), "-1e-5", "`epsilon` is -1e-5"),
    ] {
        Folder::new(&input).assert_refuses(&["--norm", "--eps", eps], cause);
    }
}

#[test]
fn the_norm_also_writes_fp8_codes_and_scales() {
    let data = bytemuck::cast_slice::<f32, u8>;
    // Each value is 4 or -4, so the output is the weights with the row's sign.
    let input = [[[1.0f32; 256], [-3.0; 256]], [[3.0; 256], [-1.0; 256]]];
    let mut weight = [[-2.0; 128], [0.5; 128]];
    (weight[0][5], weight[1][9]) = (448.0, 112.0);
    let folder = Folder::new(&file_of(&[
        (
            "input",
            Dtype::F32,
            &[2, 2, 256],
            bytemuck::cast_slice(input.as_flattened().as_flattened()),
        ),
        ("residual", Dtype::F32, &[2, 256], &[0; 2048]),
        ("weight", Dtype::F32, &[256], data(weight.as_flattened())),
    ]));
    let weight = weight.as_flattened();
    let output = [weight.to_vec(), weight.iter().map(|value| -value).collect()].concat().repeat(2);
    let residual = [[4.0; 256], [-4.0; 256]].as_flattened().repeat(2);
    // The second group's 0.5 and 112 become 2 and 448 with a scale of their own.
    for (scaling, (most, peak), shape, scales) in [
        ("token", (0x30, 0x6E), &[2, 2][..], [1.0].repeat(4)),
        ("group", (0x40, 0x7E), &[2, 2, 2], [1.0, 0.25].repeat(4)),
    ] {
        let mut row = [[0xC0u8; 128], [most; 128]];
        (row[0][5], row[1][9]) = (0x7E, peak);
        let codes =
            [row, row.map(|group| group.map(|code| code ^ 0x80))].repeat(2).concat().concat();
        folder.assert_gives(
            &["--norm", "--eps", "1e-12", "--fp8", scaling],
            &[
                ("output", Dtype::F32, &[2, 2, 256], data(&output)),
                ("residual", Dtype::F32, &[2, 2, 256], data(&residual)),
                ("codes", Dtype::U8, &[2, 2, 256], &codes),
                ("scales", Dtype::F32, shape, data(&scales)),
            ],
        );
    }
}

#[test]
fn fp8_needs_the_norm_and_rows_of_whole_groups() {
    let folder = Folder::new(&norm_file((Dtype::F32, &[1, 2]), (Dtype::F32, &[2])));
    folder.assert_refuses(
        &["--norm", "--fp8", "group"],
        "`hidden` is 2, but must be a multiple of 128",
    );
    let result =
        folder.command(["allreduce", "in", "--out", "out", "--fp8", "token"]).output().unwrap();
    assert!(!result.status.success() && String::from_utf8_lossy(&result.stderr).contains("--norm"));
}
