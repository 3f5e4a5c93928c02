"""Writing a job's files for the Lava worker, and reading its results in model time and units."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from nir_nav.arrays import Array, Floats
from nir_nav.backends.bits import unpack_spikes
from nir_nav.backends.lava.conv_sums import check_input_sums
from nir_nav.backends.lava.job import Job, allocate_array, map_array
from nir_nav.backends.lava.voltages import restore_voltages
from nir_nav.backends.protocol import Trace
from nir_nav.backends.raster import Raster, Waveform, encode_spikes
from nir_nav.errors import BackendError
from nir_nav.ir.program import Population, Program
from nir_nav.kernels.encoding import encode_inputs
from nir_nav.series import SequenceBatch, SpillFile, iterate_slices
from nir_nav.targets.loihi2.convolutions import replicate_program
from nir_nav.targets.loihi2.layout import create_netlist
from nir_nav.targets.loihi2.netlist import Site

MAX_PROCESS_COUNT = 256
CHUNK_VALUE_COUNT = 1 << 22


class JobExchange:
    """The files of one runtime, which runs `batch` in rounds of `copy_count` sequences, each on its
    own copy of the network.

    snapshot_steps: by population, the model step at which to read its voltages; the run ends there.
    Files are mapped again for each chunk, which releases the pages of the previous one.
    """

    def __init__(
        self,
        program: Program,
        batch: SequenceBatch,
        job_directory: Path,
        *,
        on_chip: bool,
        copy_count: int = 1,
        record_spikes: bool = False,
        record_voltages: bool = False,
        snapshot_steps: Mapping[str, int] | None = None,
    ) -> None:
        snapshot_steps = snapshot_steps or {}
        self.job_directory = job_directory
        self._program = program
        self._copy_count = copy_count
        self._lengths = np.fromiter(map(len, batch), np.int64)
        if snapshot_steps:
            self._lengths[:] = max(snapshot_steps.values()) + 1
        self._netlist = netlist = create_netlist(replicate_program(program, copy_count))
        if netlist.process_count > MAX_PROCESS_COUNT:
            raise BackendError(
                f"this network needs {netlist.process_count} Lava processes but nirnav starts at "
                f"most {MAX_PROCESS_COUNT}; give more populations the same time constants, or use "
                f"--backend native"
            )
        self._recorded = program.spiking_populations if record_spikes else ()
        self._probed = program.voltage_populations if record_voltages else ()
        self._snapshot_sites = [site for name in snapshot_steps for site in netlist.get_sites(name)]
        self._max_latency = max(netlist.latencies.values())
        round_lengths = np.maximum.reduceat(self._lengths, range(0, len(batch), copy_count))
        round_lengths += self._max_latency
        self._round_starts = round_lengths.cumsum() - round_lengths
        # The Lava step at which each sequence starts.
        self._starts = np.repeat(self._round_starts, copy_count)[: len(batch)]
        recorded_names = {*(population.name for population in self._recorded), *program.outputs}
        # A graded population's voltage is its output; only spiking ones keep it in a register.
        recorded_names |= {p.name for p in self._probed if not p.max_spike_count}
        job = Job(
            round_step_counts=round_lengths.tolist(),
            on_chip=on_chip,
            recorded_blocks=self._list_blocks(recorded_names),
            register_blocks=self._list_blocks(p.name for p in self._probed if p.max_spike_count),
            snapshots=[
                (snapshot_steps[site.population] + netlist.latencies[site.population], site.block)
                for site in self._snapshot_sites
            ],
        )
        self._write_files(job, batch)

    def count_model_steps(self, lava_step_count: int) -> int:
        """Return the steps of all sequences that are complete after `lava_step_count`."""
        step_counts = lava_step_count - self._max_latency - self._starts
        return int(np.clip(step_counts, 0, self._lengths).sum())

    def read_trace(self, index: int, spill_file: SpillFile) -> Trace:
        """Return the trace of sequence `index`, once the worker has completed."""
        program = self._program
        outputs = [np.vstack(list(self._read_chunks(name, index))) for name in program.outputs]
        rasters = {}
        for population in self._recorded:
            levels = population.max_spike_count
            rasters[population.name] = raster = Raster(spill_file, population.size, levels)
            for chunk in self._read_chunks(population.name, index):
                raster.rows.append_rows(encode_spikes(chunk, levels))
        waveforms = {p.name: self._read_waveform(p, index, spill_file) for p in self._probed}
        return Trace(np.hstack(outputs) / program.output_scale, rasters, waveforms)

    def read_voltages(self) -> dict[str, Floats]:
        program = self._program
        registers: dict[str, Array] = {}
        for index, site in enumerate(self._snapshot_sites):
            snapshot = np.load(self.job_directory / f"snapshot{index}.npy")
            shape = (len(snapshot), program.get_size(site.population))
            values = registers.setdefault(site.population, np.zeros(shape))
            values[:, site.neurons] = snapshot[:, site.span]
        return {
            name: program.compute_margins(name, restore_voltages(program, name, *values))
            for name, values in registers.items()
        }

    def _list_blocks(self, names: Iterable[str]) -> list[int]:
        return sorted({site.block for name in names for site in self._netlist.get_sites(name)})

    def _write_files(self, job: Job, batch: SequenceBatch) -> None:
        directory = self.job_directory
        netlist = self._netlist
        job.save_file(directory)
        netlist.save_files(directory)
        dtype: type = np.int32 if netlist.is_quantized else np.float64
        allocate_array(directory, "signal", (job.step_count, netlist.signal_size), dtype)
        for index, step_count in enumerate(job.round_step_counts):
            sequences = batch[index * self._copy_count : (index + 1) * self._copy_count]
            self._write_signal(sequences, int(self._round_starts[index]), step_count)
        allocate_array(directory, "progress", (1,), np.int64)
        for index in job.recorded_blocks:
            block = netlist.blocks[index]
            width = (block.size + 7) // 8 if block.is_lif else block.size
            record_dtype = np.uint8 if block.is_lif else dtype
            allocate_array(directory, f"block{index}", (job.step_count, width), record_dtype)
        for index in job.register_blocks:
            shape = (job.step_count, 2, netlist.get_size(index))
            allocate_array(directory, f"registers{index}", shape, dtype)

    def _write_signal(self, sequences: SequenceBatch, first_row: int, step_count: int) -> None:
        """Write one round's input and clock. A copy without a sequence receives zeros."""
        netlist = self._netlist
        unused_size = (self._copy_count - len(sequences)) * self._program.input_size
        chunk_length = max(1, CHUNK_VALUE_COUNT // netlist.signal_size)
        for steps in iterate_slices(step_count, chunk_length):
            start = max(steps.start - netlist.max_input_lag, 0)
            chunks = (encode_inputs(self._program, x[start : steps.stop])[0] for x in sequences)
            padded = [np.pad(x, ((0, steps.stop - start - len(x)), (0, 0))) for x in chunks]
            inputs = np.hstack([*padded, np.zeros((len(padded[0]), unused_size), padded[0].dtype)])
            check_input_sums(netlist, inputs)
            signal = netlist.create_host_signal(inputs, start)
            rows = slice(first_row + steps.start, first_row + steps.stop)
            map_array(self.job_directory, "signal")[rows] = signal[steps.start - start :]

    def _read_waveform(self, population: Population, index: int, spill_file: SpillFile) -> Waveform:
        name = population.name
        read_chunks = self._read_voltage_chunks if population.max_spike_count else self._read_chunks
        waveform = Waveform(spill_file, population.size)
        for chunk in read_chunks(name, index):
            waveform.append_rows(self._program.convert_voltages(name, chunk))
        return waveform

    def _read_chunks(self, name: str, index: int) -> Iterator[Array]:
        """Yield (steps, size) chunks of a population's output for one sequence, in model time."""
        for lava_steps in self._iterate_lava_steps(name, index):
            records = {}
            for site in self._netlist.get_sites(name):
                block = self._netlist.blocks[site.block]
                record = map_array(self.job_directory, f"block{site.block}")[lava_steps]
                records[site] = unpack_spikes(record, block.size) if block.is_lif else record
            yield self._gather_neurons(name, index, records)

    def _read_voltage_chunks(self, name: str, index: int) -> Iterator[Array]:
        """As `_read_chunks`, for a spiking population's voltages before the reset."""
        for lava_steps in self._iterate_lava_steps(name, index):
            rows = slice(lava_steps.start - 1, lava_steps.stop)  # every latency is at least 1
            records = {
                site: map_array(self.job_directory, f"registers{site.block}")[rows]
                for site in self._netlist.get_sites(name)
            }
            current, voltage = self._gather_neurons(name, index, records).swapaxes(0, 1)
            yield restore_voltages(self._program, name, voltage[:-1], current[1:], voltage[1:])

    def _iterate_lava_steps(self, name: str, index: int) -> Iterator[slice]:
        """Yield the chunks of Lava's steps in which a population computes sequence `index`."""
        offset = int(self._starts[index]) + self._netlist.latencies[name]
        block_size = max(block.size for block in self._netlist.blocks)
        chunk_length = max(1, CHUNK_VALUE_COUNT // block_size)
        for steps in iterate_slices(int(self._lengths[index]), chunk_length):
            yield slice(steps.start + offset, steps.stop + offset)

    def _gather_neurons(self, name: str, index: int, records: Mapping[Site, Array]) -> Array:
        """Return (..., size) for the copy that ran sequence `index`, given (..., block size) by
        site.
        """
        size = self._program.get_size(name)
        first = next(iter(records.values()))
        values = np.zeros((*first.shape[:-1], size), first.dtype)
        for site, record in records.items():
            indices = np.flatnonzero(site.neurons // size == index % self._copy_count)
            values[..., site.neurons[indices] % size] = record[..., site.offset + indices]
        return values
