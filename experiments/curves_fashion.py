"""The β sweeps of `experiments.curves`, on Fashion-MNIST."""

from experiments import curves

if __name__ == "__main__":
    curves.main(name="fashion_mnist")
