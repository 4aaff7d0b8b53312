pub(in crate::cpu::matmul) fn every_amx() -> impl Iterator<Item = super::amx::Amx> {
    [super::amx::Amx::Model].into_iter()
}
