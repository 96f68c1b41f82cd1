"""Tables 1 and 2 of Krátká and Gábris, "Quantum Computing Methods for Malware Detection" (arXiv 2510.06803).

They come from the authors' corpus and one split, so they are for orientation, not for checking a run.
"""

import itertools

import numpy as np
import pandas as pd

from qlab.svm.sweep import CELL, KERNELS, PAPER_QUBITS, PAPER_SIZES

# In thousandths. A row for each size and qubit count: the accuracy of each kernel, then its F1.
_TABLES = """
740 790 800 780 750 690 760 510   736 790 797 777 746 662 754 510
730 780 800 790 740 720 790 540   729 779 797 788 736 700 787 540
660 720 810 810 740 740 810 560   649 716 808 810 736 729 808 560
700 800 820 830 740 750 850 620   690 795 819 829 736 738 849 620
725 675 735 720 705 730 745 575   723 675 732 717 700 728 742 574
730 660 735 735 705 720 740 580   729 658 732 731 700 719 737 579
745 760 780 775 735 745 790 640   744 756 779 775 730 738 789 640
790 735 780 780 730 775 780 640   787 731 779 780 725 771 779 640
710 730 748 757 718 672 770 603   707 728 747 756 716 651 769 601
748 743 775 767 718 685 765 585   746 741 774 767 716 670 764 584
777 728 770 780 740 735 782 595   776 726 769 780 739 729 782 595
782 767 802 780 743 743 795 583   781 764 802 780 742 737 795 582
799 784 771 777 766 639 787 671   797 783 769 775 764 612 786 671
806 821 771 775 771 637 791 637   805 821 770 773 769 621 790 637
830 812 816 800 772 804 830 608   830 811 816 799 771 803 830 607
838 805 824 821 771 791 840 616   837 803 823 821 769 790 840 616
783 779 797 796 779 619 804 633   783 779 796 794 778 589 804 633
812 792 804 806 781 662 822 630   812 792 803 805 779 646 822 630
835 806 819 818 779 734 840 616   835 806 818 818 778 731 840 616
851 812 831 821 776 746 845 608   851 812 830 821 775 743 845 607
"""


def published_scores() -> pd.DataFrame:
    """One row for each cell of the paper's grid. The authors' code computes F1 as the weighted average."""
    cells = itertools.product(PAPER_SIZES, PAPER_QUBITS, KERNELS)
    frame = pd.DataFrame([(*size, *rest) for size, *rest in cells], columns=[*CELL, "kernel"])
    accuracy, f1 = np.array(_TABLES.split(), dtype=float).reshape(-1, 2, len(KERNELS)).swapaxes(0, 1) / 1000
    return frame.assign(accuracy=accuracy.ravel(), f1_weighted=f1.ravel())


def published_table(metric: str = "accuracy") -> pd.DataFrame:
    wide = published_scores().pivot(index=CELL, columns="kernel", values=metric)
    return wide[list(KERNELS)].rename_axis(columns=None)
