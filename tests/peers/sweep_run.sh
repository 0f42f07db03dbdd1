. dist/env.sh
(cd tests/peers; mkdir -p /tmp/pb; touch /tmp/pb/{cublasLt,cublas_v2,curand_kernel}.h
F="-use_fast_math --expt-relaxed-constexpr -DFLASHINFER_ENABLE_BF16 -Ithird_party/include -I/tmp/pb -Xcompiler -Wno-terminate"; N="nvcc -std=c++17 -O3 -DNDEBUG -arch=sm_90a"
$N trtllm.cu -o /tmp/pb/trtllm $F & $N vllm.cu -o /tmp/pb/vllm $F & $N floor.cu -o /tmp/pb/floor & wait; tar czf $OUT/pb.tgz -C /tmp pb) >$O/nvcc.txt 2>&1 &
t quick 40 $B/tests/suite any_sequence_is_right_over_peer_memory::gpu || { tail -n 30 $O/quick.txt; t suite 50 $B/tests/suite collectives gpu --skip emul --test-threads=1 --nocapture; exit; }
SWEEP=$X/sweep.txt t sweep 85 $X/sweep bench
wc -l $O/sweep.txt
t overlap 15 $X/sweep bench --only overlap --nccl=/tmp/libnccl.so.2
for k in "15=8" "13=1" "15=8 13=1" "14=16" "15=8 14=8"; do echo "KNOBS $k" >>$O/overlap.txt; KNOBS=$k t overlap 5 $X/sweep bench --only overlap; done
t nccl 20 $B/rankfold bench --only decoder,collectives --ranks 2 --tokens 1 --nccl=/tmp/libnccl.so.2
t floor 10 /tmp/pb/floor $O/floor.csv
t suite $((325-SECONDS)) $B/tests/suite gpu --test-threads=1
[ $SECONDS -lt 330 ] && t cli $((345-SECONDS)) $B/tests/cli --test-threads=1
[ $SECONDS -lt 340 ] && t examples $((350-SECONDS)) $B/run.sh examples
grep -c '\.\.\. ok' $O/suite.txt; grep FAILED $O/suite.txt | head -30; tail -n 3 $O/suite.txt
