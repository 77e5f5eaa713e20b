"""A torch tensor is viewed in Rust, read in NumPy and handed back, all over the same memory."""

import torch

import dlbridge


def show(step: str, address: int, shape: tuple[int, ...]) -> None:
    print(f"{step:<24} {address:#x}  shape {shape}")


def main() -> None:
    original = torch.arange(6, dtype=torch.float32).reshape(2, 3)
    show("torch", original.data_ptr(), tuple(original.shape))

    view = dlbridge.from_dlpack(original).T
    show("transposed in Rust", view.data_ptr, view.shape)

    array = dlbridge.convert(view, "numpy")
    show("NumPy", array.ctypes.data, array.shape)

    back = dlbridge.convert(array, "torch")
    show("torch again", back.data_ptr(), tuple(back.shape))

    array[2, 0] = 42
    print(f"\nAfter NumPy wrote 42, the original holds {original.tolist()}")
    print(f"With its rows reversed, {dlbridge.explain(array[::-1], 'torch').reason}")


if __name__ == "__main__":
    main()
