export CUDA_DEVICE_MAX_CONNECTIONS=32 CUDA_CACHE_DISABLE=0 CUDA_CACHE_MAXSIZE=4000000000 LD_LIBRARY_PATH=$LD_LIBRARY_PATH:/usr/local/cuda/lib64 RANKFOLD_BIN=/tmp/bundle/rankfold
gunzip -c dist/libnccl.so.2.gz > /tmp/libnccl.so.2 &
python3 -c "import tarfile;tarfile.open('dist/all.tar.xz').extractall('/tmp',filter='fully_trusted')"; wait
mkdir -p /tmp/o; O=/tmp/o; B=/tmp/bundle; X=/tmp/extra
t() { local n=$1 l=$2; shift 2; timeout -k 2 $l "$@" >>$O/$n.txt 2>&1; local r=$?; echo "[$SECONDS] $n rc=$r"; return $r; }
trap 'tar czf $OUT/o.tgz -C /tmp o' EXIT
nvidia-smi -L
