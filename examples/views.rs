//! Views an image in several ways, hands it over through DLPack, and copies it once.
//!
//! Run it with `cargo run --example views`.

use dlbridge::{DType, Index, Needs, Request, Result, Strides, Target, Tensor};

fn main() -> Result<()> {
    let image = Tensor::from_vec((0..24u8).collect(), &[2, 4, 3])?;
    println!("image   {image}");

    // Views share the image's memory. This is `image[:, 1:3, ::-1]`, with the channels first.
    let crop = image.slice(&[(..).into(), (1..3).into(), Index::step(-1)])?;
    let planes = crop.permute(&[2, 0, 1])?;
    println!("planes  {planes}, strides {:?}", planes.strides());

    // So does a DLPack consumer.
    let managed = planes.clone().into_dlpack();
    // SAFETY: the export is live and given up, and nothing writes the image.
    let imported = unsafe { Tensor::from_dlpack(managed.as_ptr()) }?;
    println!("shared  {:p} and {:p}", planes.data_ptr(), imported.data_ptr());

    // A kernel can say what it needs, and get one error for all that is amiss.
    let needs = Needs::new().dtype(DType::F32).shape(&[3, -1, -1]).contiguous();
    if let Err(error) = imported.check(&needs) {
        println!("refused {error}");
    }

    // A target makes one copy, which flips, transposes and casts in the same pass.
    let model = Target::new("the model").strides(Strides::Contiguous);
    let input = model.prepare(&imported, Request::new().dtype(DType::F32))?;
    input.check(&needs)?;
    println!("input   {input}");
    Ok(())
}
