"""torchrun --nproc-per-node=N scripts/train.py CONFIG.yaml [--key.sub=value ...]"""

from olmo_resume.train import run

if __name__ == "__main__":
    run()
