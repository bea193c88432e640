"""NeuroEvolution of Augmenting Topologies (Stanley and Miikkulainen, Evolutionary Computation 10, 2002).

Networks start with the inputs linked directly to the outputs, and gain links and nodes by mutation. Speciation
protects a new structure while its weights are tuned. Each genome's phenotype is the theta of a `MaskedNetwork`.
Equation numbers are those of the paper. There are four departures from it:

- No node is added once the layout's hidden slots are full.
- The genes of parents with equal fitness are not merged, which could exceed those slots.
- Fitness is measured from the generation's worst, because returns may be negative.
- All weights share one scale, the median of the search space's, because links are added and removed.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from evoctl.arrays import Floats, Indices, Mask
from evoctl.errors import InputError
from evoctl.optimizers.base import declare_setting
from evoctl.optimizers.genetic import GeneticAlgorithm, GeneticSettings, normalize_fitness, sort_by_fitness
from evoctl.optimizers.space import MaskedNetwork

GENE_DTYPE = np.dtype([("weight", np.float64), ("present", np.bool_), ("enabled", np.bool_)], align=True)
Genes = NDArray[np.void]


@dataclass
class Genomes:
    """A population of genomes. `genes` has shape (genome count, innovation count), with the oldest innovation first.

    The column is thus the gene's innovation number, and matching genes are aligned.
    `links[column]` is its source node and its target node.

    A node is identified by its position in the order of evaluation: negative for the inputs and the bias, between
    0 and 1 for hidden nodes, and 1, 2, ... for the outputs. All genomes agree on that order, so crossover
    cannot make a cycle, and a link is recurrent exactly when its source does not come before its target.
    """

    network: MaskedNetwork
    genes: Genes
    links: Floats

    @classmethod
    def from_thetas(cls, network: MaskedNetwork, thetas: Floats, extra_links: Mask) -> Genomes:
        """Return genomes with the weights of `thetas` on each input-output link and on `extra_links`."""
        slots = np.arange(1, network.hidden_count + 1) / (network.hidden_count + 1)
        nodes = _get_all_nodes(network, slots)
        sources, targets = (grid.ravel() for grid in np.meshgrid(nodes, nodes[nodes > 0]))
        is_included = ((sources < 0) & (targets >= 1)) | (extra_links & _is_link_allowed(network, sources, targets))
        genes = np.ones((len(thetas), np.count_nonzero(is_included)), dtype=GENE_DTYPE)
        genes["weight"] = thetas[:, is_included]
        return cls(network, genes, np.column_stack([sources, targets])[is_included])

    def compute_phenotypes(self) -> Floats:
        """Return each genome as the theta of the masked network, with its hidden nodes in the first slots."""
        network = self.network
        enabled = self.genes["enabled"]
        nodes = _get_all_nodes(network, _get_hidden_nodes(self.links))
        link_nodes = np.searchsorted(nodes, self.links)
        genome, gene = np.nonzero(enabled)
        sources, targets = link_nodes[gene].T

        is_used = np.tile((nodes < 0) | (nodes >= 1), (len(enabled), 1))
        is_used[genome, sources] = is_used[genome, targets] = True
        columns = is_used.cumsum(axis=1) - 1
        columns[:, -network.output_count :] = np.arange(
            network.column_count - network.output_count, network.column_count
        )
        rows = columns - (network.input_count + 1)

        thetas = np.zeros((len(enabled), network.row_count, network.column_count))
        thetas[genome, rows[genome, targets], columns[genome, sources]] = self.genes["weight"][enabled]
        return thetas.reshape(len(enabled), network.size)

    def add_link(self, rng: Generator, genome: int, weight: float) -> None:
        """Connect two unconnected nodes of `genome` with `weight`, if such a pair exists."""
        links = self.links[self.genes["enabled"][genome]]
        nodes = _get_all_nodes(self.network, _get_hidden_nodes(self.links[self.genes["present"][genome]]))
        is_available = _is_link_allowed(self.network, nodes[:, None], nodes)
        is_available[tuple(np.searchsorted(nodes, links).T)] = False
        if is_available.any():
            source, target = nodes[rng.choice(np.argwhere(is_available))]
            self._set_link(genome, source, target, weight)

    def add_node(self, rng: Generator, genome: int, splits: dict[int, float]) -> None:
        """Split a forward link of `genome` with a new node, if a slot is free.

        `splits` maps each gene split in this generation to its new node, so that equal splits are one innovation.
        """
        genes = self.genes[genome]
        lower, upper = self.links.clip(0, 1).T  # the interval for the position of a node on each link
        forward = np.flatnonzero(genes["enabled"] & (lower < upper))
        if len(forward) == 0 or len(_get_hidden_nodes(self.links[genes["present"]])) >= self.network.hidden_count:
            return
        gene = int(rng.choice(forward))
        node = splits.setdefault(gene, rng.uniform(lower[gene], upper[gene]))
        source, target = self.links[gene]
        genes["enabled"][gene] = False
        self._set_link(genome, source, node, 1.0)
        self._set_link(genome, node, target, genes["weight"][gene])

    def compare_genes(self, genomes: Indices, reference: int) -> tuple[Indices, Indices, Floats]:
        """Return E, D and W between each of `genomes` and `reference`.

        E and D count the excess and the disjoint genes. W is the mean weight difference of the matching genes.
        """
        present = self.genes["present"][genomes]
        reference_present = self.genes["present"][reference]
        unmatched = present ^ reference_present
        matching = present & reference_present
        gene_count = len(reference_present)
        excess_start = gene_count - np.maximum(present[:, ::-1].argmax(axis=1), reference_present[::-1].argmax())
        excess = (unmatched & (np.arange(gene_count) >= excess_start[:, None])).sum(axis=1)
        weights = self.genes["weight"]
        total_difference = (np.abs(weights[genomes] - weights[reference]) * matching).sum(axis=1)
        return excess, unmatched.sum(axis=1) - excess, total_difference / matching.sum(axis=1)

    def take_first(self, count: int) -> Genomes:
        """Return the first `count` genomes, without the innovations that none of them carries."""
        is_carried = self.genes["present"][:count].any(axis=0)
        return Genomes(self.network, np.ascontiguousarray(self.genes[:count, is_carried]), self.links[is_carried])

    def _set_link(self, genome: int, source: float, target: float, weight: float) -> None:
        """Set and enable the gene of a link in `genome`, adding a column if the link is a new innovation."""
        is_match = (self.links == (source, target)).all(axis=1)
        gene = is_match.argmax() if is_match.any() else len(self.links)
        if gene == len(self.links):
            self.links = np.append(self.links, [(source, target)], axis=0)
            self.genes = np.append(self.genes, np.zeros((len(self.genes), 1), dtype=GENE_DTYPE), axis=1)
        self.genes[genome, gene] = weight, True, True


def _get_hidden_nodes(links: Floats) -> Floats:
    return np.unique(links[(links > 0) & (links < 1)])


def _get_all_nodes(network: MaskedNetwork, hidden_nodes: Floats) -> Floats:
    """Return the inputs, the bias, `hidden_nodes` and the outputs, in evaluation order."""
    return np.concatenate(
        [np.arange(-network.input_count - 1, 0), hidden_nodes, np.arange(1, network.output_count + 1)]
    )


def _is_link_allowed(network: MaskedNetwork, sources: Floats, targets: Floats) -> Mask:
    is_forward = (sources < targets) & (sources < 1)
    return (targets > 0) & (is_forward | network.recurrent)


@dataclass(frozen=True, kw_only=True)
class NEATSettings(GeneticSettings):
    """The defaults are the paper's (section 4.1) or, where it gives none, those of Stanley's implementation."""

    excess_coefficient: float = declare_setting(1.0)
    """c1 in the compatibility distance, c1 E / N + c2 D / N + c3 W, on the excess genes E."""
    disjoint_coefficient: float = declare_setting(1.0)
    """c2, on the disjoint genes D."""
    weight_coefficient: float = declare_setting(0.4)
    """c3, on the mean weight difference W."""
    small_genome: int = declare_setting(1000)
    """N is the number of genes in the larger genome, or 1 if that is below this.

    The paper says 20, but Stanley's implementation never divides, and dividing merges all species into one.
    """
    species_threshold: float = declare_setting(3.0)
    """A genome joins the first species whose representative is within this distance."""
    species_patience: int = declare_setting(15, low=1)
    """A species that has not improved for this many generations has no offspring, unless it is the best."""
    refocus_after: int = declare_setting(20, low=1)
    """After this many generations without improvement, only the two best species have offspring."""
    elite_above: int = declare_setting(5)
    """The best genome of a species with more genomes than this survives unchanged."""
    parent_share: float = declare_setting(0.2, high=1)
    """The fraction of a species selected as parents."""
    mutation_only_rate: float = declare_setting(0.25, high=1)
    """The fraction of offspring created without crossover."""
    interspecies_rate: float = declare_setting(0.001, high=1)
    """The probability that a mate comes from any species."""
    averaging_rate: float = declare_setting(0.4, high=1)
    """The probability that a crossover averages matching weights, rather than taking each from either parent."""
    stay_disabled_rate: float = declare_setting(0.75, high=1)
    """The probability that a gene is disabled in the child when it is disabled in either parent."""
    weight_mutation_rate: float = declare_setting(0.8, high=1)
    """The probability that a genome's weights are mutated."""
    weight_reset_rate: float = declare_setting(0.1, high=1)
    """The probability that each of them is then resampled, rather than perturbed."""
    mutation_size: float = declare_setting(2.5)
    """Perturbations and resampled weights are uniform within plus or minus this."""
    add_node_rate: float = declare_setting(0.03, high=1)
    """The probability that a genome gains a node."""
    add_link_rate: float = declare_setting(0.05, high=1)
    """The probability that a genome gains a link. The paper uses 0.3 with a population of 1,000."""


class NEAT(GeneticAlgorithm):
    name = "neat"
    summary = "NEAT: grows the network's topology along with its weights"
    settings_type = NEATSettings
    settings: NEATSettings
    evolves_topology = True

    def _get_default_population_size(self) -> int:
        return 150

    def _initialize_population(self) -> Floats:
        space = self.space
        if not isinstance(space.layout, MaskedNetwork) or space.layout.size != space.size:
            raise InputError(
                "neat evolves the topology of a MaskedNetwork, so it cannot search a fixed set of weights, "
                "such as those of an earlier run. Use another optimizer."
            )
        if not space.contains(np.zeros(space.size)):
            raise InputError("neat represents an absent connection as 0, so the bounds must include 0.")
        self._network = space.layout
        self._scale = float(np.median(space.scale))
        self._species_best_fitness: Floats = np.empty(0)  # over each species' lifetime
        self._stagnation_counts: Indices = np.empty(0, dtype=np.intp)  # generations since that last improved
        self._is_elite: Mask = np.zeros(self.population, dtype=np.bool_)
        trained_links = (space.start != 0) & space.is_warm_start
        genomes = Genomes.from_thetas(self._network, super()._initialize_population(), trained_links)
        return self._speciate_population(genomes)

    def _create_next_generation(self) -> Floats:
        rng = self._rng
        order = sort_by_fitness(self._fitness)
        species = [order[self._species_labels[order] == label] for label in range(len(self._species_best_fitness))]
        self._update_stagnation(species)

        elites: list[int] = []
        parent_pairs = []
        for members, offspring_count in zip(species, self._allocate_offspring(species, order[0]), strict=True):
            if offspring_count and (len(members) > self.settings.elite_above or members[0] == order[0]):
                elites.append(members[0])
                offspring_count -= 1
            parents = members[: int(self.settings.parent_share * len(members)) + 1]
            parent_pairs.append(parents[rng.integers(len(parents), size=(2, offspring_count))])
        children = self._crossover_genomes(*np.concatenate(parent_pairs, axis=1))

        # Each species is represented by a random genome of the previous generation, appended to the new one.
        representatives = [members[rng.integers(len(members))] for members in species]
        genes = np.concatenate([children, self._genes[elites], self._genes[representatives]])
        genomes = Genomes(self._network, genes, self._links)
        self._mutate_genomes(genomes, len(children))
        self._is_elite = np.arange(self.population) >= len(children)
        return self._speciate_population(genomes)

    def _update_stagnation(self, species: list[Indices]) -> None:
        """Update the best fitness and the stagnation count of each of `species`, each sorted best first."""
        if self.noisy:  # compare with the fitness of the species' elite in this generation
            elite_fitness = np.where(self._is_elite, self._fitness, -np.inf)
            self._species_best_fitness = np.array([elite_fitness[members].max() for members in species])
        current_best_fitness = self._fitness[[members[0] for members in species]]
        has_improved = current_best_fitness > self._species_best_fitness
        self._stagnation_counts = np.where(has_improved, 0, self._stagnation_counts + 1)
        self._species_best_fitness = np.maximum(self._species_best_fitness, current_best_fitness)

    def _allocate_offspring(self, species: list[Indices], best_index: int) -> Indices:
        """Return offspring counts proportional to each species' sum of shared fitness, which is its mean fitness."""
        normalized_fitness = normalize_fitness(self._fitness)
        shared_fitness = np.array([normalized_fitness[members].mean() for members in species])  # (2)
        is_stagnant = self._stagnation_counts >= self.settings.species_patience
        if self._stall_generations > 0 and self._stall_generations % self.settings.refocus_after == 0:
            is_stagnant[sort_by_fitness(self._fitness[[members[0] for members in species]])[2:]] = True
        is_best_species = np.arange(len(species)) == self._species_labels[best_index]
        shared_fitness[is_stagnant & ~is_best_species] = 0
        cumulative = np.cumsum(shared_fitness if shared_fitness.any() else is_best_species)
        # One offspring is reserved for the best species. Rounding the cumulative sum keeps the total exact.
        cumulative_counts = np.rint(cumulative / cumulative[-1] * (self.population - 1)).astype(np.intp)
        offspring_counts: Indices = np.diff(cumulative_counts, prepend=0)
        offspring_counts[is_best_species] += 1
        return offspring_counts

    def _crossover_genomes(self, first_parents: Indices, second_parents: Indices) -> Genes:
        """Return one child per pair: matching genes from either parent, disjoint and excess genes from the fitter."""
        rng = self._rng
        settings = self.settings
        count = len(first_parents)
        interspecies_mates = rng.integers(self.population, size=count)
        second_parents = np.where(rng.random(count) < settings.interspecies_rate, interspecies_mates, second_parents)
        has_crossover = rng.random(count) >= settings.mutation_only_rate
        is_swapped = has_crossover & (self._fitness[second_parents] > self._fitness[first_parents])
        children = self._genes[np.where(is_swapped, second_parents, first_parents)]
        mates = self._genes[np.where(is_swapped, first_parents, second_parents)]

        matching = children["present"] & mates["present"] & has_crossover[:, None]
        is_averaged = rng.random((count, 1)) < settings.averaging_rate
        blend = matching * np.where(is_averaged, 0.5, rng.random(children.shape) < 0.5)
        children["weight"] = (1 - blend) * children["weight"] + blend * mates["weight"]
        was_disabled = matching & ~(children["enabled"] & mates["enabled"])
        children["enabled"][was_disabled] = rng.random(np.count_nonzero(was_disabled)) >= settings.stay_disabled_rate
        return children

    def _mutate_genomes(self, genomes: Genomes, count: int) -> None:
        """Mutate the weights and the topology of the first `count` of `genomes`, in place."""
        rng = self._rng
        settings = self.settings
        max_perturbation = settings.mutation_size * self._scale
        mutants = np.flatnonzero(rng.random(count) < settings.weight_mutation_rate)
        weights = genomes.genes["weight"][mutants]
        weights[rng.random(weights.shape) < settings.weight_reset_rate] = 0
        weights += rng.uniform(-max_perturbation, max_perturbation, weights.shape)
        genomes.genes["weight"][mutants] = weights.clip(self.space.low.min(), self.space.high.max())

        splits: dict[int, float] = {}
        for genome in np.flatnonzero(rng.random(count) < settings.add_node_rate).tolist():
            genomes.add_node(rng, genome, splits)
        for genome in np.flatnonzero(rng.random(count) < settings.add_link_rate).tolist():
            genomes.add_link(rng, genome, rng.uniform(-max_perturbation, max_perturbation))

    def _speciate_population(self, genomes: Genomes) -> Floats:
        """Assign `genomes` to species, store them as the population, and return their phenotypes.

        The rows after the first `population` are the representatives of the existing species.
        """
        labels = np.empty(self.population, dtype=np.intp)
        unassigned = np.arange(self.population)
        existing_species_count = len(self._species_best_fitness)
        label = 0
        while len(unassigned):
            representative = self.population + label if label < existing_species_count else int(unassigned[0])
            distances = self._compute_distances(genomes, unassigned, representative)
            is_compatible = distances <= self.settings.species_threshold
            labels[unassigned[is_compatible]] = label
            unassigned = unassigned[~is_compatible]
            label += 1
        surviving_labels, self._species_labels = np.unique(labels, return_inverse=True)
        self._species_best_fitness = np.append(self._species_best_fitness, np.full(label, -np.inf))[surviving_labels]
        self._stagnation_counts = np.append(self._stagnation_counts, np.zeros(label, dtype=np.intp))[surviving_labels]

        genomes = genomes.take_first(self.population)
        self._genes = genomes.genes
        self._links = genomes.links
        return genomes.compute_phenotypes()

    def _compute_distances(self, genomes: Genomes, members: Indices, reference: int) -> Floats:
        """Return the compatibility distance between each of `members` and `reference`."""
        settings = self.settings
        present = genomes.genes["present"]
        excess, disjoint, weight_difference = genomes.compare_genes(members, reference)
        max_gene_count = np.maximum(present[members].sum(axis=1), present[reference].sum())
        n = np.where(max_gene_count < settings.small_genome, 1, max_gene_count)
        topology_term = (settings.excess_coefficient * excess + settings.disjoint_coefficient * disjoint) / n
        return np.asarray(topology_term + settings.weight_coefficient * weight_difference / self._scale)  # (1)
